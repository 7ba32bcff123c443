"""The pipeline's VAE stage: its tile size, its decoder, and where the model stays meanwhile."""

import copy
import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from yue2_kernels.acoustic.vae_decoder import FusedDecoder, can_fuse
from yue2_kernels.interfaces import Pipeline, Vae
from yue2_kernels.layerwise.state import original, override
from yue2_kernels.pipeline.staging import is_staged, keep_only
from yue2_kernels.pipeline.upstream import upstream_module

_HALO_FRAMES = 16


class _Settings(NamedTuple):
    resident: bool
    compile_mode: str | None
    fused: bool
    tf32: bool
    core_frames: int  # What a mode set, or 0.
    own_core_frames: int | None  # What to restore when a mode sets none.


def has_stage(pipe: Pipeline) -> bool:
    """Say whether the pipeline decodes audio as public YuE2's does."""
    return all(hasattr(pipe, name) for name in ("decode", "_vae", "_model"))


def _own_core_frames(pipe: Pipeline) -> int | None:
    current, before = getattr(pipe, "vae_core_frames", None), getattr(pipe, "_yue2_vae", None)
    return before.own_core_frames if before and current == before.core_frames else current


def core_frames_chosen(pipe: Pipeline) -> bool:
    """Say whether the user gave a tile size other than the one that the pipeline picks itself."""
    automatic = 512 if getattr(pipe, "memory_budget_gib", 24) <= 12 else 1024
    return _own_core_frames(pipe) not in (None, automatic)


def configure(pipe: Pipeline, flags: Mapping[str, str]) -> None:
    """Apply a mode's flags, given with their values. No `vae_core` restores the tile size."""
    compile_mode = flags.get("vae_mode", "default") if "vae_compile" in flags else None
    tf32, core_frames = "vae_tf32" in flags, int(flags.get("vae_core", 0))
    chosen = ("resident" in flags, compile_mode, tf32 or "vae_fused" in flags, tf32, core_frames)
    if not (hasattr(pipe, "_yue2_vae") or any(chosen)):
        return
    vars(pipe)["_yue2_vae"] = _Settings(*chosen, own := _own_core_frames(pipe))
    if own is not None:
        pipe.vae_core_frames = core_frames or own
    if has_stage(pipe):
        override(pipe, decode=_decode, _vae=_VAE)


def _decode(pipe: Pipeline, latents: object, **options: object) -> object:
    """Replace the pipeline's `decode`."""
    model, settings = pipe._model, vars(pipe)["_yue2_vae"]
    resident = settings.resident and not getattr(pipe, "offload_ar", False)
    if model is not None and is_staged(pipe, model):
        keep_only(model, "vae", pipe.device)
        pipe._model = None
    if resident:
        pipe._model = None  # `decode` moves the model that it finds to the CPU.
    try:
        # Another VAE, the untiled decoder and other shapes are left to the pipeline.
        usual = not any(options.values()) and getattr(latents, "shape", ())[1:] == (64,)
        if settings.fused and usual and can_fuse(_loaded_vae(pipe)):
            return _decode_fused(pipe, latents, settings.tf32, keep=resident)
        return original(pipe, "decode")(latents, **options)
    finally:
        pipe._model = model


def _loaded_vae(pipe: Pipeline) -> Vae:
    if pipe._vae is None:
        with pipe._status("Loading audio decoder"):
            pipe._vae = upstream_module(pipe, "modeling_vae").YuE2VAE.from_pretrained(
                pipe.vae_dir, decoder_only=True, device="cpu", local_files_only=True
            )
    return pipe._vae


@torch.inference_mode()
def _decode_fused(pipe: Pipeline, latents: object, tf32: bool, keep: bool) -> object:
    """Run our decoder under YuE2's own tiling. The song stays on the GPU until it is whole."""
    torch.cuda.empty_cache()  # The NAR stage's blocks are too small to be used again here.
    vae = _loaded_vae(pipe)
    tiler = copy.copy(vae)
    fused = vars(vae).pop("_yue2_fused", None) or FusedDecoder(vae.decoder, pipe.device)
    tiler.decode = functools.partial(fused, tf32=tf32)
    if keep:
        vars(vae)["_yue2_fused"] = fused
    frames = torch.as_tensor(latents, dtype=torch.float32).T[None]
    tiles = -(-frames.shape[-1] // pipe.vae_core_frames)
    with pipe._status("Decoding audio", total=tiles, unit="chunks") as status:
        audio = tiler.decode_tiled(
            frames,
            core_frames=pipe.vae_core_frames,
            halo_frames=_HALO_FRAMES,
            output_device=pipe.device,
            on_progress=lambda done, total: status.update(done, total=total),
        )
        if not audio.isfinite().all():
            raise ValueError("the VAE gave samples that are not finite; check the latents")
        return audio[0].clamp_(-1, 1).T.contiguous().cpu().numpy()


def _get_vae(pipe: Pipeline) -> Vae | None:
    """Return the pipeline's VAE, compiled if the mode asks. `decode` loads and uses it at once."""
    vae, mode = vars(pipe)["_vae"], vars(pipe)["_yue2_vae"].compile_mode
    if vae is not None and vars(vae).get("_yue2_compile_mode") != mode:
        vars(vae)["_yue2_compile_mode"] = mode
        vae.decoder._compiled_call_impl = None
        if mode:
            vae.decoder.compile(mode=mode)
    return vae


_VAE = property(_get_vae, lambda pipe, vae: vars(pipe).update(_vae=vae))
