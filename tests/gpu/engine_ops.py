"""Runs one kind of vLLM's ops from the libraries in a folder, and prints JSON.

For each op: a digest of its result, and the seconds that its first call took.
"""

import hashlib
import json
import sys
import time
from pathlib import Path

import torch

# vLLM's id for unsigned 4-bit weights with a bias of 8.
UINT4B8 = 1125899907892224


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda").to(dtype)


def rms_norm():
    out = randn(9, 4096)
    torch.ops._C.rms_norm(out, randn(9, 4096), randn(4096), 1e-6)
    return out


def silu_and_mul():
    out = randn(9, 1024)
    torch.ops._C.silu_and_mul(out, randn(9, 2048))
    return out


def rotary_embedding():
    query = randn(9, 1024)
    torch.ops._C.rotary_embedding(
        torch.arange(9, device="cuda"), query, None, 128, randn(9, 128), True
    )
    return query


def moe_sum():
    out = randn(9, 512)
    torch.ops._moe_C.moe_sum(randn(9, 4, 512), out)
    return out


def _packed(*shape):
    return torch.randint(2**31 - 1, shape, dtype=torch.int32, device="cuda")


def gptq_marlin_repack():
    return torch.ops._C.gptq_marlin_repack(_packed(32, 256), 256, 256, 4, False)


def awq_marlin_repack():
    return torch.ops._C.awq_marlin_repack(_packed(256, 32), 256, 256, 4, False)


def marlin_gemm():
    workspace = torch.zeros(1024, dtype=torch.int32, device="cuda")
    weight, scales = _packed(16, 512), randn(2, 256, dtype=torch.half)
    return torch.ops._C.marlin_gemm(
        randn(8, 256, dtype=torch.half),
        None,
        weight,
        None,
        scales,
        None,
        None,
        None,
        workspace,
        UINT4B8,
        8,
        256,
        256,
        False,
        True,
        False,
    )


def flash_attention_2():
    query, keys, values = (randn(256, 8, 128) for _ in range(3))
    starts = torch.tensor([0, 100, 256], dtype=torch.int32, device="cuda")
    unused, window = [None] * 4, (-1, -1)
    settings = (156, 156, 0.0, 0.088, False, True, *window, 0.0, False, 0, None)
    op = torch.ops._vllm_fa2_C.varlen_fwd
    return op(query, keys, values, None, starts, starts, *unused, *settings)[0]


if __name__ == "__main__":
    for library in Path(sys.argv[1]).rglob("*.abi3.so"):
        torch.ops.load_library(library)
    digests, seconds = {}, {}
    randn(1).cpu(), _packed(1).cpu()
    for op in sys.argv[2:]:
        torch.manual_seed(0)
        try:
            started = time.monotonic()
            result = globals()[op]().cpu()
            seconds[op] = round(time.monotonic() - started, 3)
            if not result.double().std() > 0:
                raise RuntimeError("it wrote nothing")
        except RuntimeError as error:
            digests[op] = f"failed: {error}"
        else:
            digests[op] = hashlib.sha256(
                bytes(result.view(torch.uint8).flatten().tolist())
            ).hexdigest()
    print(json.dumps({"digests": digests, "seconds": seconds}))
