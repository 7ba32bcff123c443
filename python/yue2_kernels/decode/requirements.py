"""Checks that a model and a GPU can use the decoder, before anything is changed."""

import torch
from torch import nn

from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.tiles import tile_store
from yue2_kernels.interfaces import Model
from yue2_kernels.kernels.loading import kernel
from yue2_kernels.layerwise.adapters import check_no_adapter
from yue2_kernels.vocabulary import SEMANTIC

_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def check_device(device: torch.device) -> None:
    """Refuse a device that this wheel's kernels cannot run on."""
    if device.type != "cuda":
        raise ValueError(f"yue2_kernels needs an NVIDIA GPU, and the model runs on {device}")
    try:
        kernel().swiglu(torch.zeros(16, dtype=torch.bfloat16, device=device))
    except RuntimeError as error:
        raise ValueError(f"yue2_kernels cannot run on {device}: {error}") from None


def layer_format(model: Model) -> str | None:
    """Return "bf16", "int8" or "w4a8" for tiles, "w4a4" for OrbitQuant, and None for neither."""
    if store := tile_store(model):
        return store.format
    return None if isinstance(model.model.layers[0].self_attn.q_proj, nn.Linear) else "w4a4"


def check_model(model: Model, device: torch.device, *, quantized: bool) -> None:
    """Refuse a model that the kernels cannot run. Unless `quantized`, BF16 layers pass too."""
    check_no_adapter(model)
    for name, size in _SHAPE.items():
        if (found := getattr(model.config, name, None)) != size:
            raise ValueError(f"the kernels are built for YuE2's {name} of {size}, not {found}")
    if model.config.vocab_size < SEMANTIC.spans[-1].stop:
        raise ValueError(f"a vocabulary of {model.config.vocab_size} lacks YuE2's codec tokens")
    if (dtype := model.model.norm.weight.dtype) != torch.bfloat16:
        raise ValueError(f"the model is {dtype}; load it as torch.bfloat16")
    if model.training:
        raise ValueError("the model is in training mode; call model.eval()")
    for index, layer in enumerate(() if tile_store(model) else model.model.layers):
        for group in HalfLayer.ar(layer).groups():
            dense = all(
                isinstance(x, nn.Linear) and x.bias is None and x.weight.dtype == dtype
                for x in group.layers
            )
            if not group.is_w4a4 and (quantized or not dense):
                fix = "call yue2_kernels.accelerate" if dense else "load it in BF16 or as W4A4"
                raise ValueError(f"layer {index} is not OrbitQuant W4A4 without a bias; {fix}")
    check_device(device)
