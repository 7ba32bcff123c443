"""`accelerate`, which converts a YuE2 pipeline's model and replaces the pipeline's stages."""

import importlib.util

import torch
from torch import nn

from yue2_kernels.decode.requirements import check_device, check_format, check_model
from yue2_kernels.formats.saving import PathLike
from yue2_kernels.formats.tiles import is_tiled
from yue2_kernels.formats.w4a4 import QuantConfig
from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.layerwise.state import original, override, state_of
from yue2_kernels.pipeline import memory, songs
from yue2_kernels.pipeline.conversion import conversions, quantize_model
from yue2_kernels.pipeline.modes import AppliedFlags, apply_mode, mode_flags
from yue2_kernels.pipeline.request import Request, request_of
from yue2_kernels.pipeline.saved_models import load_quantized
from yue2_kernels.pipeline.staging import is_staged, keep_only
from yue2_kernels.pipeline.synthesis import synthesize
from yue2_kernels.pipeline.upstream import is_upstream, model_config


def accelerate(
    pipe: Pipeline,
    mode: str = "fast",
    *,
    warm: bool = False,
    quant_config: QuantConfig = None,
    saved: PathLike | None = None,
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
    if is_upstream(pipe):
        memory.check(pipe, model_config(pipe), mode, memory.SHORTEST)
    request = Request(mode, warm, quant_config, saved)
    applied = _prepare(pipe, request)
    vars(pipe)["_yue2_request"] = request
    override(pipe, _generate=songs.generate_phase, _load_model=_load_model)
    if is_upstream(pipe):
        override(
            pipe, __call__=songs.one_song, synthesize=synthesize, effective_config=_effective_config
        )
    pipe._load_model()
    torch.cuda.empty_cache()
    return applied


def _host_model(pipe: Pipeline) -> Model:
    """The pipeline's model where it is, or else on the CPU."""
    if (model := getattr(pipe, "_model", None)) is not None:
        return model
    device, pipe.device = pipe.device, torch.device("cpu")
    try:
        return original(pipe, "_load_model")()
    finally:
        pipe.device = device


def _prepare(pipe: Pipeline, request: Request) -> AppliedFlags:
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


def _load_model(pipe: Pipeline, *args: object, **kwargs: object) -> Model:
    if pipe._model is None or not state_of(pipe._model).has_decoder:  # The pipeline was closed.
        _prepare(pipe, request_of(pipe))
    model = _host_model(pipe)
    if not is_staged(pipe, model):
        with torch.inference_mode(False):
            return original(pipe, "_load_model")(*args, **kwargs)
    for_nar = any((*args, *kwargs.values()))
    keep_only(model, "nar" if for_nar else "tokens", pipe.device)
    return model


def _effective_config(pipe: Pipeline, *args: object, **kwargs: object) -> dict[str, object]:
    """A result records what made it. This is also a part of its identity."""
    model = pipe._model or pipe._load_model()
    flags = state_of(model).flags | conversions(model)
    return original(pipe, "effective_config")(*args, **kwargs) | {
        "quantization": "w4a8" if is_tiled(model) else "w4a4",
        "yue2_kernels": {"mode": request_of(pipe).mode, "flags": sorted(flags)},
    }
