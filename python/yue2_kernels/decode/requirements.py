"""Checks that a model and a GPU can use the decoder, before anything is changed."""

import torch
from torch import nn

from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.tiles import is_tiled
from yue2_kernels.interfaces import Model
from yue2_kernels.kernels.loading import kernel
from yue2_kernels.vocabulary import SEMANTIC

_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def has_fp8(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 9)


def check_device(device: torch.device, fp8: bool = False) -> None:
    """Refuse a device that this wheel's kernels cannot run on."""
    if device.type != "cuda":
        raise ValueError(f"yue2_kernels needs an NVIDIA GPU, and the model runs on {device}")
    try:
        kernel().swiglu(torch.zeros(16, dtype=torch.bfloat16, device=device))
    except RuntimeError as error:
        raise ValueError(f"yue2_kernels cannot run on {device}: {error}") from None
    if fp8 and not has_fp8(device):
        raise ValueError(f"FP8 needs a GPU of sm89 or later, unlike {device}; use mode 'w4a8'")


def check_format(model: Model, w4a8: bool) -> None:
    """Refuse to convert from one quantized format to another. Each is made from BF16 weights."""
    dense = isinstance(model.model.layers[0].mlp.down_proj, nn.Linear)
    if not dense and w4a8 != is_tiled(model):
        held, wanted = ("W4A4", "W4A8") if w4a8 else ("W4A8", "W4A4")
        raise ValueError(
            f"the model is {held}, and {wanted} is made from BF16; "
            "load the BF16 model again, as after pipe.close()"
        )


def check_model(model: Model, device: torch.device, *, quantized: bool) -> None:
    """Refuse a model that the kernels cannot run. Unless `quantized`, BF16 layers pass too."""
    for name, size in _SHAPE.items():
        if (found := getattr(model.config, name, None)) != size:
            raise ValueError(f"the kernels are built for YuE2's {name} of {size}, not {found}")
    if model.config.vocab_size < SEMANTIC.spans[-1].stop:
        raise ValueError(f"a vocabulary of {model.config.vocab_size} lacks YuE2's codec tokens")
    if (dtype := model.model.norm.weight.dtype) != torch.bfloat16:
        raise ValueError(f"the model is {dtype}; load it as torch.bfloat16")
    if model.training:
        raise ValueError("the model is in training mode; call model.eval()")
    for index, layer in enumerate(() if is_tiled(model) else model.model.layers):
        for group in HalfLayer.ar(layer).groups():
            dense = all(
                isinstance(x, nn.Linear) and x.bias is None and x.weight.dtype == dtype
                for x in group.layers
            )
            if not group.is_w4a4 and (quantized or not dense):
                fix = "call yue2_kernels.accelerate" if dense else "load it in BF16 or as W4A4"
                raise ValueError(f"layer {index} is not OrbitQuant W4A4 without a bias; {fix}")
    check_device(device)
