"""Named sets of flags, and which of them take effect on this host."""

import logging

from yue2_kernels import heads, projections, vae
from yue2_kernels.int8_rows import install_int8_embed
from yue2_kernels.nar import install_nar_compile
from yue2_kernels.state import Module, state_of

_EXACT = frozenset(
    {"lookahead", "resident", "abc_crop", "vae_compile", "vae_mode=default", "vae_core=256"}
)
_HANDOFF = frozenset({"kv_handoff", "lazy_handoff"})
_FAST = _EXACT | _HANDOFF | {"int8_heads", "w8a8"}
MODES: dict[str, frozenset[str]] = {
    "off": frozenset(),
    "exact": _EXACT,
    "fast": _FAST,
    "lowmem": _FAST | {"int8_embed"},
    "turbo": _EXACT | _HANDOFF | {"w4_heads", "int8_embed"},
}

_FORK_ONLY = ("kv_handoff", "lazy_handoff", "nar_graph")
_ROUTE_FLAGS = ("wq_rms", "wq_oproj", "wq_down", "tq_oproj", "epi_add")
_OTHERS = (
    "lookahead",
    "abc_crop",
    "resident",
    "vae_compile",
    "vae_mode",
    "vae_core",
    "w8a8",
    "int8_heads",
    "w4_heads",
    "int8_embed",
    "nar_compile",
)
_log = logging.getLogger(__name__)


class AppliedFlags(list[str]):
    """The flags that took effect, sorted. `inactive` gives the reason for each of the rest."""

    inactive: dict[str, str]


def mode_flags(name: str) -> frozenset[str]:
    if name not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {name!r}")
    for flag in MODES[name]:
        if flag.partition("=")[0] not in _FORK_ONLY + _ROUTE_FLAGS + _OTHERS:
            raise ValueError(f"mode {name!r} has the unknown flag {flag!r}")
    return frozenset(MODES[name])


def apply_mode(pipe: Module, model: Module, name: str, warm: bool = False) -> AppliedFlags:
    """Switch to a mode. Head and embedding conversions stay when a later mode lacks them.

    Compiling the VAE pays only over several songs, so it needs `warm`.
    """
    flags = {f for f in mode_flags(name) if warm or not f.startswith(("vae_compile", "vae_mode"))}
    reasons = {f: _why_inactive(f.partition("=")[0], flags, pipe, model) for f in sorted(flags)}
    applied = AppliedFlags(flag for flag, reason in reasons.items() if not reason)
    applied.inactive = {flag: reason for flag, reason in reasons.items() if reason}
    on = dict(flag.partition("=")[::2] for flag in applied)

    if "w4_heads" in on:
        config = (getattr(pipe, "orbit_manifest", None) or {}).get("config")
        heads.install_w4_heads(model, config)
    if "int8_heads" in on:
        heads.install_int8_heads(model)
    if "int8_embed" in on:
        install_int8_embed(model)
    heads.use_w8a8_head_kernel("w8a8" in on, model)
    state = state_of(model)
    state.lookahead, state.abc_crop = "lookahead" in on, "abc_crop" in on
    projections.install_fused_gemv(model, 0)
    projections.install_wq(model, "wq_rms" in on, "wq_oproj" in on, "wq_down" in on)
    projections.install_epi_add(model, "epi_add" in on)
    projections.install_triton_quant(model, ["o_proj"], "tq_oproj" in on)
    install_nar_compile(model, "nar_compile" in on)
    compile_mode = on.get("vae_mode", "default") if "vae_compile" in on else None
    vae.configure(pipe, "resident" in on, compile_mode, int(on.get("vae_core", 0)))
    for flag, reason in applied.inactive.items():
        _log.info("%s is inactive: %s", flag, reason)
    return applied


def _why_inactive(flag: str, flags: set[str], pipe: Module, model: Module) -> str | None:
    state, head = state_of(model), model.lm_head
    # The model may be parked on the CPU between songs.
    on_gpu = str(getattr(pipe, "device", head.weight.device)).startswith("cuda")
    kind = heads.converted(head)
    if heads.has_bf16(head):
        kind = "w4" if "w4_heads" in flags else kind or ("int8" if "int8_heads" in flags else None)
    knows_phase = state.has_decoder or hasattr(head, "_semantic_phase")
    obstacles = [
        (_FORK_ONLY, True, "public YuE2's NAR stage has no such path"),
        (("lookahead",), not state.has_decoder, "it needs the decoder that `accelerate` installs"),
        (("abc_crop",), not knows_phase, "nothing tells the head the phase; use `accelerate`"),
        (("abc_crop",), kind is not None, "converted heads hold only their phase's rows"),
        (("int8_heads", "w8a8"), kind != "int8", "the head is not INT8; reload the model"),
        (("w4_heads",), kind != "w4", "the BF16 head was dropped; reload the model"),
        (("w8a8", "resident", *_ROUTE_FLAGS), not on_gpu, "the model does not run on a GPU"),
        (_ROUTE_FLAGS, state.profile == "reference", "no profile is installed"),
        (_ROUTE_FLAGS, state.has_decoder, "the decoder has its own route"),
        (
            ("resident", "vae_compile", "vae_mode"),
            not vae.is_public(pipe),
            "the pipeline has no VAE stage",
        ),
        (("vae_mode",), "vae_compile" not in flags, "the VAE is not compiled"),
        (
            ("vae_core",),
            not hasattr(pipe, "vae_core_frames"),
            "the pipeline has no vae_core_frames",
        ),
    ]
    return next((reason for names, holds, reason in obstacles if holds and flag in names), None)
