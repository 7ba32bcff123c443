"""`accelerate`, which converts a YuE2 pipeline's model and replaces the pipeline's stages."""

import importlib.util
import logging

import torch

from yue2_kernels.decode.requirements import check_device, check_model, layer_format
from yue2_kernels.formats.saving import PathLike, SavedModel
from yue2_kernels.formats.tiles import tile_store
from yue2_kernels.formats.w4a4 import QuantConfig
from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.layerwise.adapters import check_no_adapter
from yue2_kernels.layerwise.state import original, override, state_of
from yue2_kernels.pipeline import calibration, conversion, memory, songs
from yue2_kernels.pipeline.conversion import wanted_format
from yue2_kernels.pipeline.modes import MODES, AppliedFlags, apply_mode, mode_flags
from yue2_kernels.pipeline.request import Request, request_of
from yue2_kernels.pipeline.saved_models import load_quantized
from yue2_kernels.pipeline.staging import is_staged, keep_only
from yue2_kernels.pipeline.synthesis import synthesize
from yue2_kernels.pipeline.upstream import is_upstream, model_config

_log = logging.getLogger("yue2_kernels")


def accelerate(
    pipe: Pipeline,
    mode: str | None = None,
    *,
    warm: bool = False,
    quant_config: QuantConfig = None,
    saved: PathLike | None = None,
) -> AppliedFlags:
    """Convert the pipeline's model for a mode, and replace the pipeline's stages.

    Without a `mode`, take the most exact one that fits the GPU. `saved` is a file from
    `save_quantized`, to load in place of converting. Return the mode's flags that took effect.
    Raise ValueError, before anything changes, if the pipeline, its model, that file or the GPU is
    not supported, or if the GPU is too small.
    """
    if mode is not None and wanted_format(mode_flags(mode)) != "w4a4" and quant_config is not None:
        raise ValueError(f"leave out quant_config, as {mode!r} does not use OrbitQuant")
    if not all(hasattr(pipe, name) for name in ("_load_model", "_generate", "_status", "device")):
        raise ValueError(f"accelerate takes a YuE2Pipeline, not a {type(pipe).__name__}")
    for option, supported in (("backend", ("torch", "torch-eager")), ("quantization", ("none",))):
        if (found := getattr(pipe, option, supported[0])) not in supported:
            raise ValueError(f"make the pipeline with {option}={supported[0]!r}, not {found!r}")
    check_device(torch.device(pipe.device))
    if mode is None:
        mode = "fast" if quant_config is not None else _default_mode(pipe, saved)
    if is_upstream(pipe):
        converts = not saved and not (pipe._model and layer_format(pipe._model))
        memory.check(pipe, model_config(pipe), mode, memory.SHORTEST._replace(converts=converts))
    request = Request(mode, warm, quant_config, saved)
    applied = _prepare(pipe, request)
    vars(pipe)["_yue2_request"] = request
    override(pipe, _generate=songs.generate_phase, _load_model=_load_model)
    if is_upstream(pipe):
        override(pipe, __call__=songs.one_song, synthesize=synthesize, effective_config=_config)
    pipe._load_model()
    torch.cuda.empty_cache()
    return applied


def _default_mode(pipe: Pipeline, saved: PathLike | None) -> str:
    """Choose the most exact mode that the weights allow and that fits, and say which."""
    if saved:
        held = SavedModel.read(saved).conversions
        allowed = [name for name, flags in MODES.items() if flags & conversion.CONVERSIONS == held]
    else:
        check_no_adapter(model := _host_model(pipe))
        if layer_format(model) == "w4a4":
            return "fast"
        held = frozenset(conversion.conversions(model))
        allowed = [name for name, flags in MODES.items() if held <= flags]
    if not (allowed := [name for name in allowed if wanted_format(MODES[name]) != "w4a4"]):
        raise ValueError(f"no mode is made for weights with {sorted(held)}; name a mode")
    mode = allowed[0]
    if is_upstream(pipe):
        mode = memory.first_that_fits(pipe, model_config(pipe), allowed)
    if "bf16" in MODES[mode] or held:
        _log.info("yue2_kernels took the mode %r", mode)
    else:
        _log.warning("yue2_kernels took the quantized mode %r, as no more exact one fits", mode)
    return mode


def _host_model(pipe: Pipeline) -> Model:
    """Return the pipeline's model where it is, or else load it on the CPU."""
    if (model := getattr(pipe, "_model", None)) is not None:
        return model
    device, pipe.device = pipe.device, torch.device("cpu")
    try:
        return original(pipe, "_load_model")()
    finally:
        pipe.device = device


def _prepare(pipe: Pipeline, request: Request) -> AppliedFlags:
    """Load or convert the model that the request needs, and apply the mode."""
    flags, device = mode_flags(request.mode), torch.device(pipe.device)
    model = load_quantized(pipe, request.saved, flags) if request.saved else _host_model(pipe)
    check_model(model, device, quantized=False)
    conversion.check_format(model, wanted := wanted_format(flags))
    if wanted == "w4a4" and not importlib.util.find_spec("orbitquant"):
        raise ValueError("quantizing needs OrbitQuant: pip install orbitquant==0.15.0")
    pipe._model, moments = model, None
    if wanted == "w4a8" and not layer_format(model) and is_upstream(pipe):
        with pipe._status("Sampling songs to calibrate 4-bit weights"):
            sampled = calibration.sample_songs(pipe, model)
        torch.cuda.empty_cache()  # So that the tiles do not pin a larger block of the sampler's.
        moments = calibration.layer_moments(model, sampled, device)
    label, layers = f"Preparing mode {request.mode}", model.model.layers
    with pipe._status(label, total=len(layers), unit="layers") as status:
        try:
            options = status.advance, request.quant_config, moments
            conversion.convert_layers(model, wanted, device, *options)
            return apply_mode(pipe, model, request.mode, request.warm)
        except BaseException:
            if layer_format(model):
                _log.warning("The half-converted model was dropped, and any LoRA merged into it")
                pipe._model = None
            raise


def _load_model(pipe: Pipeline, *args: object, **kwargs: object) -> Model:
    """Replace the pipeline's `_load_model`, which each stage calls first."""
    if pipe._model is not None:
        check_no_adapter(pipe._model)
    if pipe._model is None or not state_of(pipe._model).has_decoder:  # The pipeline was closed.
        _prepare(pipe, request_of(pipe))
    model, for_nar = _host_model(pipe), any((*args, *kwargs.values()))
    if is_staged(pipe, model):
        keep_only(model, "nar" if for_nar else "tokens", pipe.device)
    elif tile_store(model):
        keep_only(model, "all", pipe.device)
    else:
        with torch.inference_mode(False):
            return original(pipe, "_load_model")(*args, **kwargs)
    return model


def _config(pipe: Pipeline, *args: object, **kwargs: object) -> dict[str, object]:
    """Replace `effective_config`, to add the mode to what a song records and is identified by."""
    model = pipe._model or pipe._load_model()
    flags = state_of(model).flags | conversion.conversions(model)
    return original(pipe, "effective_config")(*args, **kwargs) | {
        "quantization": "none" if (held := layer_format(model)) == "bf16" else held,
        "yue2_kernels": {"mode": request_of(pipe).mode, "flags": sorted(flags)},
    }
