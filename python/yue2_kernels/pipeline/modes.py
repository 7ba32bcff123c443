"""Defines the modes as sets of flags, and applies the flags that can take effect."""

import logging

import torch

from yue2_kernels.decode.requirements import layer_format
from yue2_kernels.formats.tiles import TILE_FORMATS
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
_TILED = frozenset({"lookahead", "kv_handoff", "vae_core=256"})
_BF16 = _TILED | {"bf16", "abc_crop", "vae_fused"}
_QUANTIZED = _TILED | {"int8_heads", "w8a8", "vae_fused", "vae_tf32"}
_LARGE, _STAGED = {"resident", "nar_graph"}, {"staged", "lazy_handoff"}
_SMALL = _STAGED | {"int8_kv", "int8_embed", "nar_int8"}
# From the most exact to the least, which is the order in which `accelerate` tries them.
MODES: dict[str, frozenset[str]] = {
    "bf16": _BF16 | _LARGE,
    "bf16_small": _BF16 | _STAGED,
    "int8": _QUANTIZED | _LARGE | {"int8"},
    "int8_small": _QUANTIZED | _SMALL | {"int8"},
    "w4a8": _QUANTIZED | _LARGE | {"w4a8"},
    "w4a8_small": _QUANTIZED | _SMALL | {"w4a8"},
    "w4a8_fp8": _QUANTIZED | _LARGE | {"w4a8", "int8_kv", "nar_fp8", "fp8_attention"},
    "off": frozenset(),
    "exact": _EXACT,
    "fast": _FAST,
    "lowmem": _FAST | {"int8_embed"},
    "turbo": _EXACT | _HANDOFF | {"w4_heads", "int8_embed"},
}

_ROUTE_FLAGS = ("wq_rms", "wq_oproj", "wq_down", "tq_oproj", "epi_add")
_VAE_FLAGS = ("resident", "vae_compile", "vae_mode", "vae_fused", "vae_tf32")
_OTHERS = ("lookahead", "abc_crop", "vae_core", "w8a8", "int8_kv", "lazy_handoff", "nar_compile")
_KNOWN = CONVERSIONS | OWN_NAR | {*_ROUTE_FLAGS, *_VAE_FLAGS, *_OTHERS}
_log = logging.getLogger(__name__)


class AppliedFlags(list[str]):
    """A `mode`'s flags that took effect, sorted. `inactive` says why each other one did not."""

    mode: str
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
    applied.mode = name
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
    vae_stage.configure(pipe, on)
    if request := getattr(pipe, "_yue2_request", None):
        request.mode, request.warm = name, warm
    for flag, reason in applied.inactive.items():
        _log.info("%s is inactive: %s", flag, reason)
    return applied


def _why_inactive(flag: str, flags: set[str], pipe: Pipeline, model: Model) -> str | None:
    """Return the reason why a flag cannot take effect, or None if it can."""
    state, head, layers = state_of(model), model.lm_head, layer_format(model)
    # The model may be parked on the CPU between songs.
    device = torch.device(getattr(pipe, "device", head.weight.device))
    kind = heads.head_format(head)
    if heads.has_bf16(head):
        kind = "w4" if "w4_heads" in flags else kind or ("int8" if "int8_heads" in flags else None)
    knows_phase = state.has_decoder or hasattr(head, "_semantic_phase")
    nar_flags, fused_vae = (*OWN_NAR, "lazy_handoff"), ("vae_fused", "vae_tf32")
    gpu_flags = ("w8a8", "resident", *fused_vae, *nar_flags, *_ROUTE_FLAGS)
    nar_kind = nar_format(model) or ("nar_fp8" if "nar_fp8" in flags else "nar_int8")
    offloads = getattr(pipe, "offload_ar", False)
    obstacles = [
        (("lookahead", *nar_flags), not state.has_decoder, "it needs the decoder of `accelerate`"),
        (TILE_FORMATS, flag != layers, "the layers have another format; use `accelerate`"),
        (("int8_kv",), layers not in ("int8", "w4a8"), "the layers are not INT8 or W4A8"),
        ((*nar_flags, *fused_vae), not is_upstream(pipe), "the pipeline is not public YuE2's"),
        (("lazy_handoff",), not flags & OWN_NAR, "the NAR stage is YuE2's own"),
        (("nar_compile",), bool(flags & OWN_NAR), "our NAR stage has its own fused kernels"),
        (("nar_fp8", "nar_int8"), flag != nar_kind, "the NAR layers have the other format"),
        (("abc_crop",), not knows_phase, "nothing tells the head the phase; use `accelerate`"),
        (("abc_crop",), kind is not None, "converted heads hold only their phase's rows"),
        (("int8_heads", "w8a8"), kind != "int8", "the head is not INT8; reload the model"),
        (("w4_heads",), kind != "w4", "the BF16 head was dropped; reload the model"),
        (gpu_flags, device.type != "cuda", "the model does not run on a GPU"),
        (("resident",), offloads or "staged" in flags, "offload_ar or `staged` frees the GPU"),
        (_ROUTE_FLAGS, state.profile == "reference", "no profile is installed"),
        (_ROUTE_FLAGS, state.has_decoder, "the decoder has its own route"),
        (_VAE_FLAGS, not vae_stage.has_stage(pipe), "the pipeline has no VAE stage"),
        (("vae_compile", "vae_mode"), bool(flags & {*fused_vae}), "the VAE is fused"),
        (("vae_mode",), "vae_compile" not in flags, "the VAE is not compiled"),
        (("vae_core",), not hasattr(pipe, "vae_core_frames"), "there is no vae_core_frames"),
        (("vae_core",), vae_stage.core_frames_chosen(pipe), "you chose a vae_core_frames"),
    ]
    return next((reason for names, holds, reason in obstacles if holds and flag in names), None)
