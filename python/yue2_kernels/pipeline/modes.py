"""Defines the modes as sets of flags, and applies the flags that can take effect."""

import logging

import torch

from yue2_kernels.decode.requirements import has_fp8
from yue2_kernels.formats.tiles import is_tiled
from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.layerwise import heads, projections
from yue2_kernels.layerwise.nar_compile import install_nar_compile
from yue2_kernels.layerwise.state import state_of
from yue2_kernels.pipeline import vae_stage
from yue2_kernels.pipeline.conversion import CONVERSIONS, convert, nar_format
from yue2_kernels.pipeline.staging import OWN_NAR, with_offload
from yue2_kernels.pipeline.upstream import is_upstream

_EXACT = frozenset(
    {"lookahead", "resident", "abc_crop", "vae_compile", "vae_mode=default", "vae_core=256"}
)
_HANDOFF = frozenset({"kv_handoff", "lazy_handoff"})
_FAST = _EXACT | _HANDOFF | {"int8_heads", "w8a8"}
_W4A8 = frozenset(
    {"w4a8", "lookahead", "int8_heads", "w8a8", "kv_handoff", "vae_tf32", "vae_core=256"}
)
MODES: dict[str, frozenset[str]] = {
    "off": frozenset(),
    "exact": _EXACT,
    "fast": _FAST,
    "lowmem": _FAST | {"int8_embed"},
    "turbo": _EXACT | _HANDOFF | {"w4_heads", "int8_embed"},
    "w4a8": _W4A8 | {"resident", "nar_graph"},
    "w4a8_fp8": _W4A8 | {"resident", "nar_graph", "nar_fp8"},
    "w4a8_small": _W4A8 | {"staged", "lazy_handoff", "int8_kv", "int8_embed", "nar_int8"},
}

_ROUTE_FLAGS = ("wq_rms", "wq_oproj", "wq_down", "tq_oproj", "epi_add")
_VAE_FLAGS = ("resident", "vae_compile", "vae_mode", "vae_tf32")
_OTHERS = ("lookahead", "abc_crop", "vae_core", "w8a8", "int8_kv", "lazy_handoff", "nar_compile")
_KNOWN = CONVERSIONS | OWN_NAR | {*_ROUTE_FLAGS, *_VAE_FLAGS, *_OTHERS}
_log = logging.getLogger(__name__)


class AppliedFlags(list[str]):
    """The flags that took effect, sorted. `inactive` gives the reason for each of the rest."""

    inactive: dict[str, str]


def mode_flags(name: str) -> frozenset[str]:
    """Return a mode's flags, and refuse an unknown mode or flag."""
    if name not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {name!r}")
    for flag in MODES[name]:
        if flag.partition("=")[0] not in _KNOWN:
            raise ValueError(f"mode {name!r} has the unknown flag {flag!r}")
    return frozenset(MODES[name])


def wanted_flags(pipe: Pipeline, name: str) -> frozenset[str]:
    """Return a mode's flags, with those that the pipeline's own options add."""
    return with_offload(pipe, mode_flags(name))


def apply_mode(pipe: Pipeline, model: Model, name: str, warm: bool = False) -> AppliedFlags:
    """Switch to a mode. Conversions of weights stay when a later mode lacks them.

    Compiling the VAE pays only over several songs, so it needs `warm`.
    """
    cold = () if warm else ("vae_compile", "vae_mode")
    flags = {flag for flag in wanted_flags(pipe, name) if not flag.startswith(cold)}
    reasons = {f: _why_inactive(f.partition("=")[0], flags, pipe, model) for f in sorted(flags)}
    applied = AppliedFlags(flag for flag, reason in reasons.items() if not reason)
    applied.inactive = {flag: reason for flag, reason in reasons.items() if reason}
    on = dict(flag.partition("=")[::2] for flag in applied)

    config = (getattr(pipe, "orbit_manifest", None) or {}).get("config")
    convert(model, on.keys(), getattr(pipe, "device", None), config)
    heads.use_w8a8_head_kernel("w8a8" in on, model)
    state = state_of(model)
    state.flags, state.hand_offs = frozenset(applied), []
    projections.install_fused_gemv(model, 0)
    projections.install_wq(model, "wq_rms" in on, "wq_oproj" in on, "wq_down" in on)
    projections.install_epi_add(model, "epi_add" in on)
    projections.install_triton_quant(model, enabled="tq_oproj" in on)
    install_nar_compile(model, "nar_compile" in on)
    compile_mode = on.get("vae_mode", "default") if "vae_compile" in on else None
    vae_stage.configure(
        pipe, "resident" in on, compile_mode, "vae_tf32" in on, int(on.get("vae_core", 0))
    )
    if request := getattr(pipe, "_yue2_request", None):
        request.mode, request.warm = name, warm
    for flag, reason in applied.inactive.items():
        _log.info("%s is inactive: %s", flag, reason)
    return applied


def _why_inactive(flag: str, flags: set[str], pipe: Pipeline, model: Model) -> str | None:
    """Return the reason why a flag cannot take effect, or None if it can."""
    state, head = state_of(model), model.lm_head
    # The model may be parked on the CPU between songs.
    device = torch.device(getattr(pipe, "device", head.weight.device))
    on_gpu = device.type == "cuda"
    kind = heads.head_format(head)
    if heads.has_bf16(head):
        kind = "w4" if "w4_heads" in flags else kind or ("int8" if "int8_heads" in flags else None)
    knows_phase = state.has_decoder or hasattr(head, "_semantic_phase")
    nar_flags = (*OWN_NAR, "lazy_handoff")
    nar_kind = nar_format(model) or ("nar_fp8" if "nar_fp8" in flags else "nar_int8")
    offloads = getattr(pipe, "offload_ar", False)
    obstacles = [
        (
            ("lookahead", *nar_flags),
            not state.has_decoder,
            "it needs the decoder that `accelerate` installs",
        ),
        (("w4a8", "int8_kv"), not is_tiled(model), "the layers are not W4A8; use `accelerate`"),
        ((*nar_flags, "vae_tf32"), not is_upstream(pipe), "the pipeline is not public YuE2's"),
        (("lazy_handoff",), not flags & OWN_NAR, "the NAR stage is YuE2's own"),
        (("nar_compile",), bool(flags & OWN_NAR), "our NAR stage has its own fused kernels"),
        (("nar_fp8", "nar_int8"), flag != nar_kind, "the NAR layers have the other format"),
        (("nar_fp8",), not (on_gpu and has_fp8(device)), "FP8 needs a GPU of sm89 or later"),
        (("abc_crop",), not knows_phase, "nothing tells the head the phase; use `accelerate`"),
        (("abc_crop",), kind is not None, "converted heads hold only their phase's rows"),
        (("int8_heads", "w8a8"), kind != "int8", "the head is not INT8; reload the model"),
        (("w4_heads",), kind != "w4", "the BF16 head was dropped; reload the model"),
        (
            ("w8a8", "resident", "vae_tf32", *nar_flags, *_ROUTE_FLAGS),
            not on_gpu,
            "the model does not run on a GPU",
        ),
        (("resident",), offloads or "staged" in flags, "offload_ar or `staged` frees the GPU"),
        (_ROUTE_FLAGS, state.profile == "reference", "no profile is installed"),
        (_ROUTE_FLAGS, state.has_decoder, "the decoder has its own route"),
        (_VAE_FLAGS, not vae_stage.has_stage(pipe), "the pipeline has no VAE stage"),
        (("vae_compile", "vae_mode"), "vae_tf32" in flags, "vae_tf32 has its own fused kernels"),
        (("vae_mode",), "vae_compile" not in flags, "the VAE is not compiled"),
        (
            ("vae_core",),
            not hasattr(pipe, "vae_core_frames"),
            "the pipeline has no vae_core_frames",
        ),
        (("vae_core",), vae_stage.core_frames_chosen(pipe), "you chose a vae_core_frames"),
    ]
    return next((reason for names, holds, reason in obstacles if holds and flag in names), None)
