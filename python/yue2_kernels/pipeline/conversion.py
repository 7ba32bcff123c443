"""Converts a model's weights to the formats that a mode's flags name."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from yue2_kernels.decode.requirements import layer_format
from yue2_kernels.formats import w4a4
from yue2_kernels.formats.byte_rows import FP8, ByteRows
from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.tiles import TILE_FORMATS, install_tiles, tile_store
from yue2_kernels.interfaces import Model
from yue2_kernels.layerwise import heads
from yue2_kernels.layerwise.adapters import check_no_adapter
from yue2_kernels.layerwise.profiles import patch_model
from yue2_kernels.layerwise.state import share_state, state_of

_NAR_TYPES = {"nar_fp8": FP8, "nar_int8": torch.int8}
# The flags that change weights for good.
CONVERSIONS = frozenset({*TILE_FORMATS, "int8_heads", "w4_heads", "int8_embed", *_NAR_TYPES})


def nar_format(model: Model) -> str | None:
    """Return the flag that converted the NAR layers, if one did."""
    last = getattr(getattr(model.model.layers[-1], "nar_mlp", None), "down_proj", None)
    held = last.value_type if isinstance(last, ByteRows) else None
    return next((flag for flag, dtype in _NAR_TYPES.items() if dtype == held), None)


def conversions(model: Model) -> set[str]:
    """Return the flags whose changes the weights already have."""
    head = heads.head_format(model.lm_head)
    embed = "int8_embed" if hasattr(model.model.embed_tokens, "int8_rows") else None
    found = {layer_format(model), head and f"{head}_heads", embed, nar_format(model)}
    return {flag for flag in CONVERSIONS if flag in found}


def wanted_format(flags: Set[str]) -> str:
    """Return the format of the autoregressive layers in a mode with these flags."""
    return next((name for name in TILE_FORMATS if name in flags), "w4a4")


def check_format(model: Model, wanted: str) -> None:
    """Refuse to convert from one format to another, as each is made from the original weights."""
    held = {layer_format(model), *(conversions(model) if wanted == "bf16" else ())}
    if other := sorted(name for name in held if name and name != wanted):
        raise ValueError(
            f"the model was converted to {other[0]}, and {wanted} is made from the original "
            "weights; load them again, as after pipe.close()"
        )


@contextmanager
def visiting(module: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Move a module to `device`, and afterwards back to where it was."""
    home = next(module.parameters()).device
    try:
        module.to(device or home)
        yield
    finally:
        module.to(home)
        torch.cuda.empty_cache()  # Or a small tensor may settle in the large block, and pin it.


@torch.inference_mode(False)
def convert(
    model: Model,
    flags: Set[str],
    device: torch.device | None = None,
    config: w4a4.QuantConfig = None,
) -> None:
    """Convert the head, the embedding and the NAR layers, with one matrix at a time on `device`.

    After an interruption, a repeat does the rest.
    """
    missing = flags - conversions(model)
    if missing & {"w4_heads", "int8_heads"}:
        with visiting(model.lm_head, device):
            if "w4_heads" in missing:
                heads.install_w4_heads(model, config)
            if "int8_heads" in missing:
                heads.install_int8_heads(model)
    if "int8_embed" in missing:
        with visiting(model.model.embed_tokens, device):
            heads.install_int8_embed(model)
    for flag in sorted(missing & _NAR_TYPES.keys()):
        for layer in model.model.layers:
            for parent, name in HalfLayer.nar(layer).projections():
                if isinstance(dense := getattr(parent, name), nn.Linear):
                    converted = ByteRows([dense.weight.detach().to(device)], _NAR_TYPES[flag])
                    setattr(parent, name, converted.to(dense.weight.device))


def quantize_model(
    model: Model,
    quant_config: w4a4.QuantConfig = None,
    on_layer: Callable[[], object] | None = None,
    *,
    w4a8: bool = False,
    device: torch.device | None = None,
) -> None:
    """Convert the autoregressive layers to W4A4, or to W4A8 without calibration, for GraphDecoder.

    The model stays where it is. If `device` is given, one matrix at a time is converted there.
    """
    convert_layers(model, "w4a8" if w4a8 else "w4a4", device, on_layer, quant_config)
    if store := tile_store(model):
        store.to(model.model.norm.weight.device)


def convert_layers(
    model: Model,
    wanted: str,
    device: torch.device | None = None,
    on_layer: Callable[[], object] | None = None,
    quant_config: w4a4.QuantConfig = None,
    moments: Iterable[Sequence[Tensor]] | None = None,
) -> None:
    """Convert the autoregressive layers to a format, unless they have it."""
    check_no_adapter(model)
    check_format(model, wanted)
    state = state_of(model)
    if wanted in TILE_FORMATS:
        if not tile_store(model):
            install_tiles(model, wanted, device, on_layer, moments)
        share_state(model, state).has_decoder = True
        return
    if state.profile == "reference" and heads.head_format(model.lm_head):
        raise ValueError("the heads were converted before the layers; reload the model")
    for layer in model.model.layers:
        for parent, name in HalfLayer.ar(layer).projections():
            if isinstance(linear := getattr(parent, name), nn.Linear):
                label = f"{'mlp' if parent is layer.mlp else 'self_attn'}.{name}"
                quantized = w4a4.quantize(linear.weight.to(device), quant_config, label)
                if not w4a4.is_w4a4(quantized):
                    raise ValueError("quant_config must give W4A4 with blocks of 2048")
                setattr(parent, name, quantized.to(linear.weight.device))
        if on_layer:
            on_layer()
    # An earlier profile's groups hold the BF16 layers, so they are made again.
    patch_model(model, "fast", fuse_rms_quant=True)
    state.has_decoder = True
