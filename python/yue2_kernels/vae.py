"""The pipeline's last stage: its tile size, compiling it, and keeping the model on the GPU."""

from typing import NamedTuple

from yue2_kernels.state import Module, original, override


class _Settings(NamedTuple):
    resident: bool
    compile_mode: str | None
    own_core_frames: int | None  # What to restore when a mode sets none.


def is_public(pipe: Module) -> bool:
    return all(hasattr(pipe, name) for name in ("decode", "_vae", "_model"))


def configure(pipe: Module, resident: bool, compile_mode: str | None, core_frames: int) -> None:
    before: _Settings | None = getattr(pipe, "_yue2_vae", None)
    if not (before or resident or compile_mode or core_frames):
        return
    own = before.own_core_frames if before else getattr(pipe, "vae_core_frames", None)
    pipe._yue2_vae = _Settings(resident, compile_mode, own)
    if own is not None:
        pipe.vae_core_frames = core_frames or own
    if resident or compile_mode:
        override(pipe, decode=_decode, _vae=_VAE)


def _decode(pipe: Module, *args: object, **kwargs: object) -> object:
    model = pipe._model
    if pipe._yue2_vae.resident:
        pipe._model = None  # `decode` moves the model that it finds to the CPU.
    try:
        return original(pipe, "decode")(*args, **kwargs)
    finally:
        pipe._model = model


def _get_vae(pipe: Module) -> Module:
    """The pipeline loads its VAE inside `decode`, so this is where it can be compiled."""
    vae, mode = pipe.__dict__["_vae"], pipe._yue2_vae.compile_mode
    if vae is not None and vae.__dict__.get("_yue2_compile_mode") != mode:
        vae.__dict__["_yue2_compile_mode"] = mode
        vae.decoder._compiled_call_impl = None
        if mode:
            vae.decoder.compile(mode=mode)
    return vae


_VAE = property(_get_vae, lambda pipe, vae: pipe.__dict__.update(_vae=vae))
