"""One call that speeds up a public YuE2 pipeline."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from yue2_kernels import heads, memory, modes, songs
from yue2_kernels.linear import is_w4a4, projections_of
from yue2_kernels.modes import AppliedFlags, apply_mode, mode_flags
from yue2_kernels.profiles import patch_model
from yue2_kernels.public import is_public, model_config
from yue2_kernels.saving import load_quantized
from yue2_kernels.staging import is_staged, keep_only
from yue2_kernels.state import Module, original, override, share_state, state_of
from yue2_kernels.support import check_device, check_format, check_model
from yue2_kernels.synthesis import synthesize
from yue2_kernels.tiles import install_tiles, is_tiled


@dataclass
class _Request:
    """What a pipeline that was closed does again when it next loads its model."""

    mode: str
    warm: bool
    quant_config: Module
    saved: str | os.PathLike[str] | None


def accelerate(
    pipe: Module,
    mode: str = "fast",
    *,
    warm: bool = False,
    quant_config: Module = None,
    saved: str | os.PathLike[str] | None = None,
) -> AppliedFlags:
    """Quantize the autoregressive layers, unless they are, and take over the pipeline's stages.

    `saved` is a file from `save_quantized`, to load in place of quantizing. Returns the flags of
    `mode` that took effect. Raises ValueError, before it changes anything, if the pipeline, its
    model, that file or the GPU is not supported, or if the GPU is too small.
    """
    flags = mode_flags(mode)
    if not all(hasattr(pipe, name) for name in ("_load_model", "_generate", "_status", "device")):
        raise ValueError(f"accelerate takes a YuE2Pipeline, not a {type(pipe).__name__}")
    for option, supported in (("backend", ("torch", "torch-eager")), ("quantization", ("none",))):
        if (found := getattr(pipe, option, supported[0])) not in supported:
            raise ValueError(f"make the pipeline with {option}={supported[0]!r}, not {found!r}")
    if quant_config is not None and "w4a8" in flags:
        raise ValueError(
            f"quant_config is for OrbitQuant, which {mode!r} does not use; leave it out"
        )
    check_device(torch.device(pipe.device), fp8="nar_fp8" in flags)
    if is_public(pipe):
        memory.check(pipe, model_config(pipe), mode, memory.SHORTEST)
    request = _Request(mode, warm, quant_config, saved)
    applied = _prepare(pipe, request)
    pipe._yue2_request = request
    override(pipe, _generate=songs.generate_phase, _load_model=_load_model)
    if is_public(pipe):
        override(
            pipe, __call__=songs.one_song, synthesize=synthesize, effective_config=_effective_config
        )
    pipe._load_model()
    torch.cuda.empty_cache()
    return applied


def _host_model(pipe: Module) -> Module:
    """The pipeline's model where it is, or else on the CPU."""
    if (model := getattr(pipe, "_model", None)) is not None:
        return model
    device, pipe.device = pipe.device, torch.device("cpu")
    try:
        return original(pipe, "_load_model")()
    finally:
        pipe.device = device


def _prepare(pipe: Module, request: _Request) -> AppliedFlags:
    flags, device = mode_flags(request.mode), torch.device(pipe.device)
    model = load_quantized(pipe, request.saved, flags) if request.saved else _host_model(pipe)
    check_model(model, device, quantized=False)
    check_format(model, w4a8="w4a8" in flags)
    if "w4a8" not in flags and not importlib.util.find_spec("orbitquant"):
        raise ValueError("quantizing needs OrbitQuant: pip install orbitquant==0.15.0")
    pipe._model = model
    with pipe._status("Quantizing model", total=len(model.model.layers), unit="layers") as status:
        try:
            quantize_model(
                model, request.quant_config, status.advance, w4a8="w4a8" in flags, device=device
            )
            return apply_mode(pipe, model, request.mode, request.warm)
        except BaseException:
            if not isinstance(model.model.layers[0].self_attn.q_proj, nn.Linear):
                pipe._model = None  # It may be half converted; the pipeline loads it again.
            raise


def quantize_model(
    model: Module,
    quant_config: Module = None,
    on_layer: Callable[[], object] | None = None,
    *,
    w4a8: bool = False,
    device: torch.device | None = None,
) -> None:
    """Make a model ready for GraphDecoder, in W4A4 or in W4A8. Its NAR layers stay as they are.

    The model stays where it is. If `device` is given, one matrix at a time is converted there.
    """
    state = state_of(model)
    check_format(model, w4a8)
    if w4a8:
        if not is_tiled(model):
            install_tiles(model, device, on_layer)
        share_state(model, state).has_decoder = True
        return
    if state.profile == "reference" and heads.converted(model.lm_head):
        raise ValueError("the heads were converted before the layers; reload the model")
    for layer in model.model.layers:
        for parent, name in projections_of(layer.self_attn, layer.mlp):
            if isinstance(linear := getattr(parent, name), nn.Linear):
                label = f"{'mlp' if parent is layer.mlp else 'self_attn'}.{name}"
                quantized = heads.quantize_w4(linear.weight.to(device), quant_config, label)
                if not is_w4a4(quantized):
                    raise ValueError("quant_config must give W4A4 with blocks of 2048")
                setattr(parent, name, quantized.to(linear.weight.device))
        if on_layer:
            on_layer()
    # Also over an earlier profile, whose groups hold the BF16 layers.
    patch_model(model, "fast", fuse_rms_quant=True)
    state.has_decoder = True


def _load_model(pipe: Module, *args: object, **kwargs: object) -> Module:
    if pipe._model is None or not state_of(pipe._model).has_decoder:  # The pipeline was closed.
        _prepare(pipe, pipe._yue2_request)
    if not is_staged(pipe, pipe._model):
        with torch.inference_mode(False):
            return original(pipe, "_load_model")(*args, **kwargs)
    for_nar = any((*args, *kwargs.values()))
    keep_only(pipe._model, "nar" if for_nar else "tokens", pipe.device)
    return pipe._model


def _effective_config(pipe: Module, *args: object, **kwargs: object) -> dict[str, object]:
    """A result records what made it. This is also a part of its identity."""
    model = pipe._model or pipe._load_model()
    flags = state_of(model).flags | modes.conversions(model)
    return original(pipe, "effective_config")(*args, **kwargs) | {
        "quantization": "w4a8" if is_tiled(model) else "w4a4",
        "yue2_kernels": {"mode": pipe._yue2_request.mode, "flags": sorted(flags)},
    }
