"""One call that speeds up a public YuE2 pipeline."""

import importlib.util
from collections.abc import Callable, Sequence

import torch
from torch import nn

from yue2_kernels import heads
from yue2_kernels.generation import generate_tokens
from yue2_kernels.linear import is_w4a4
from yue2_kernels.modes import AppliedFlags, apply_mode, mode_flags
from yue2_kernels.profiles import patch_model
from yue2_kernels.state import Module, original, override, state_of
from yue2_kernels.support import check_device, check_model

_PROJECTIONS = {
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
}


def accelerate(
    pipe: Module, mode: str = "fast", *, warm: bool = False, quant_config: Module = None
) -> AppliedFlags:
    """Quantize the autoregressive layers to W4A4, unless they are, and install the decoder.

    Returns the flags of `mode` that took effect. Raises ValueError, before it changes anything,
    if the pipeline, its model or the GPU is not supported.
    """
    mode_flags(mode)
    if not all(hasattr(pipe, name) for name in ("_load_model", "_generate", "_status", "device")):
        raise ValueError(f"accelerate takes a YuE2Pipeline, not a {type(pipe).__name__}")
    for option, supported in (("backend", ("torch", "torch-eager")), ("quantization", ("none",))):
        if (found := getattr(pipe, option, supported[0])) not in supported:
            raise ValueError(f"make the pipeline with {option}={supported[0]!r}, not {found!r}")
    check_device(torch.device(pipe.device))
    flags = _prepare(pipe, original(pipe, "_load_model")(), mode, warm, quant_config)
    pipe._yue2_request = (mode, warm, quant_config)
    override(pipe, _generate=_generate, _load_model=_load_model)
    return flags


def _prepare(pipe: Module, model: Module, mode: str, warm: bool, config: Module) -> AppliedFlags:
    check_model(model, torch.device(pipe.device), quantized=False)
    if not importlib.util.find_spec("orbitquant"):
        raise ValueError("quantizing needs OrbitQuant: pip install orbitquant==0.15.0")
    with pipe._status("Quantizing model", total=len(model.model.layers), unit="layers") as status:
        quantize_model(model, config, status.advance)
    flags = apply_mode(pipe, model, mode, warm)
    torch.cuda.empty_cache()
    return flags


def quantize_model(
    model: Module, quant_config: Module = None, on_layer: Callable[[], object] | None = None
) -> None:
    """Make a model ready for GraphDecoder. Its NAR layers stay as they are."""
    state = state_of(model)
    if state.profile == "reference" and heads.converted(model.lm_head):
        raise ValueError("the heads were converted before the layers; reload the model")
    for layer in model.model.layers:
        for block, names in _PROJECTIONS.items():
            for name in names:
                linear = getattr(parent := getattr(layer, block), name)
                if isinstance(linear, nn.Linear):
                    quantized = heads.quantize_w4(linear.weight, quant_config, f"{block}.{name}")
                    if not is_w4a4(quantized):
                        raise ValueError("quant_config must give W4A4 with blocks of 2048")
                    setattr(parent, name, quantized)
        if on_layer:
            on_layer()
    # Also over an earlier profile, whose groups hold the BF16 layers.
    patch_model(model, "fast", fuse_rms_quant=True)
    state.has_decoder = True


def _load_model(pipe: Module, *args: object, **kwargs: object) -> Module:
    model = original(pipe, "_load_model")(*args, **kwargs)
    if not state_of(model).has_decoder:  # The pipeline was closed, and has loaded BF16 again.
        _prepare(pipe, model, *pipe._yue2_request)
    return model


def _generate(
    pipe: Module, prefix: Sequence[int], sampling: Module, seed: int, phase: str, **options: Module
) -> object:
    model, listener = pipe._load_model(), options.pop("on_token", None)
    with pipe._status(
        "Planning score" if phase == "abc" else "Generating song", unit="tokens"
    ) as status:

        def on_token(token_phase: str, token: int) -> None:
            status.advance()
            if listener:
                listener(token_phase, token)

        graphs = getattr(pipe, "backend", "torch") != "torch-eager"
        result = generate_tokens(
            model,
            prefix,
            sampling,
            seed,
            phase,
            on_token=on_token,
            use_cuda_graph=graphs,
            **options,
        )
        if result[2]:
            status.finish(status="truncated")
        return result
