"""Valid arguments for every kernel entry, by name."""

import inspect

import torch
from support.yue2 import ACT_EPS, INV_SQRT_BLOCK, RMS_EPS, operands, orbitquant_layer, randn

FOLDERS = {
    "kernel": ["rmsnorm", "rope", "swiglu", "qkv_decode"],
    "rms_kernel": ["rmsquant"],
    "fused_kernel": [
        "fused_gemv",
        "fused_gemv2",
        "rmsquant_add",
        "wq_rms",
        "wq_plain",
        "wq_swiglu",
        "quantize_rows_int8",
        "gemv_w8a8",
        "gemv_w4a4",
    ],
}
ENTRIES = [name for names in FOLDERS.values() for name in names]


def entry(name):
    import yue2_kernels

    folder = next(folder for folder, names in FOLDERS.items() if name in names)
    return getattr(getattr(yue2_kernels, folder)(), name)


def arguments(name, device):
    def bf16(*shape):
        return randn(*shape, device=device)

    def integers(dtype, *shape):
        return torch.randint(100, shape, dtype=dtype, device=device)

    rotation, weight = operands(orbitquant_layer(16, 6144 if name == "wq_swiglu" else 2048, device))
    angles = (2, 1, 1, 64) if name == "rope" else (2, 1, 64)
    known = {
        "x": bf16(2, 1, 8, 128) if name == "rope" else bf16(2, 2048),
        "h": bf16(2, 2048),
        "gu": bf16(2, 12288),
        "qkv": bf16(2, 1, 4096),
        "gamma": bf16(2048),
        **{key: bf16(128) for key in ("q_gamma", "k_gamma")},
        **{key: bf16(*angles).float() for key in ("cos", "sin")},
        "positions": torch.tensor([0, 3], device=device),
        **{key: bf16(2, 4, 8, 128) for key in ("keys", "values")},
        **dict(zip(("perm", "signs", "boundaries"), rotation, strict=True)),
        **dict(zip(("packed_w", "row_norms", "ac", "wc", "asc", "wsc"), weight, strict=True)),
        "packed": integers(torch.uint8, 2, 1024),
        "q": integers(torch.int8, 2, 128),
        "rows": integers(torch.int8, 16, 128),
        **{key: bf16(size).float() for key, size in (("norms", 2), ("s", 2), ("scale", 16))},
        "bias": bf16(16),
        "num_heads": 16,
        **dict.fromkeys(("eps", "rms_eps"), RMS_EPS),
        "act_eps": ACT_EPS,
        "inv_sqrt_block": INV_SQRT_BLOCK,
    }
    return {key: known[key] for key in inspect.signature(entry(name)).parameters if key in known}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)
