"""Patches a model's autoregressive layers to use the kernels for decoding steps.

Longer inputs, other dtypes and other devices fall back to the model's own code.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from yue2_kernels.formats.groups import HalfLayer, LinearGroup
from yue2_kernels.interfaces import Attention, Layer, Mlp, Model, Norm
from yue2_kernels.kernels.loading import kernel
from yue2_kernels.layerwise import heads, projections
from yue2_kernels.layerwise.adapters import check_no_adapter
from yue2_kernels.layerwise.state import (
    decode_sized,
    fits_kernels,
    original,
    override,
    share_state,
    state_of,
)
from yue2_kernels.reference import BLOCK, HEAD_DIM

PROFILES = ("reference", "exact", "fast", "memory")
_CACHING_PROFILES = ("fast", "memory")
_NORM_ROWS = 32


class _PatchedAttention(Attention):
    packed_qkv: LinearGroup


class _PatchedMlp(Mlp):
    packed_gate_up: LinearGroup
    packed_down: LinearGroup


class _DeferredNorm(NamedTuple):
    """Stands for a norm's result inside one layer, so that the next projection can compute it."""

    x: Tensor
    norm: Norm

    @property
    def shape(self) -> torch.Size:
        return self.x.shape


def install(model: Model, profile: str, *, fuse_rms_quant: bool = False) -> None:
    """Patch the model. It is left as it was if this raises, and a repeat does nothing."""
    if profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(PROFILES)}, not {profile!r}")
    if profile == "reference" or state_of(model).profile != "reference":
        return
    try:
        grouped = [HalfLayer.ar(layer).groups() for layer in model.model.layers]
    except AttributeError as error:
        raise ValueError(f"this is not a YuE2 model: {error}") from None
    check_no_adapter(model)
    if heads.head_format(model.lm_head):
        raise ValueError("install must come before the heads are converted; reload the model")
    if fuse_rms_quant and profile not in _CACHING_PROFILES:
        raise ValueError(f"fuse_rms_quant needs the fast or memory profile, not {profile!r}")
    normed = [group for groups in grouped for group in (groups.qkv, groups.gate_up)]
    if fuse_rms_quant and not all(x.is_w4a4 and x.first_w4a4.in_features == BLOCK for x in normed):
        raise ValueError("fuse_rms_quant needs W4A4 projections of 2048 inputs, without a bias")
    patch_model(model, profile, fuse_rms_quant)


def patch_model(model: Model, profile: str, fuse_rms_quant: bool) -> None:
    """Patch the model without any check, also over an earlier profile."""
    state = share_state(model, state_of(model))
    state.profile, state.fuse_rms_quant = profile, fuse_rms_quant
    for layer in model.model.layers:
        half = HalfLayer.ar(layer)
        groups = half.groups()
        vars(half.attention).update(packed_qkv=groups.qkv)
        vars(half.mlp).update(packed_gate_up=groups.gate_up, packed_down=groups.down)
        override(layer, forward=_layer_forward)
        override(half.mlp, forward=mlp_forward)
        override(half.attention, project_qkv=project_qkv)
        if profile in _CACHING_PROFILES:
            override(half.attention, project_qkv_cache=project_qkv_cache)
        for norm in half.norms():
            override(norm, forward=norm_forward)
        for group in groups:
            for linear in group.layers if group.is_w4a4 else ():
                override(linear, forward=_o_forward if group is groups.output else _linear_forward)
    override(model.model.norm, forward=norm_forward)
    override(model.lm_head, forward=heads.head_forward)
    vars(model)["_compact_sampling"] = profile in _CACHING_PROFILES


def _layer_forward(layer: Layer, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    if decode_sized(x, _NORM_ROWS):
        check_no_adapter(layer)  # One may have come after `install`.
    state, norms = state_of(layer), (layer.input_layernorm, layer.post_attention_layernorm)
    state.deferred_norms = norms if state.fuse_rms_quant else ()
    try:
        return original(layer)(x, *args, **kwargs)
    finally:
        state.deferred_norms = ()


def norm_forward(norm: Norm, x: Tensor) -> Tensor | _DeferredNorm:
    """Compute an RMS norm. Only inside a patched layer may it be left to the next projection."""
    if decode_sized(x) and norm in state_of(norm).deferred_norms:
        return _DeferredNorm(x, norm)
    fits = x.shape[-1] in (HEAD_DIM, BLOCK) and norm.weight.dtype == x.dtype
    if fits and decode_sized(x, _NORM_ROWS):
        return kernel().rmsnorm(x.contiguous(), norm.weight.detach(), norm.eps)
    return original(norm)(x)


def _linear_forward(layer: nn.Module, x: Tensor) -> Tensor:
    if state_of(layer).has_decoder and fits_kernels(x):
        return LinearGroup(layer).multiply_many(x)
    return original(layer)(x)


def _o_forward(layer: nn.Module, x: Tensor) -> Tensor:
    if decode_sized(x):
        return projections.oproj_project(x.contiguous(), layer)
    return _linear_forward(layer, x)


def _decoding(x: Tensor | _DeferredNorm) -> bool:
    return isinstance(x, _DeferredNorm) or decode_sized(x)


def _project(x: Tensor | _DeferredNorm, group: LinearGroup) -> Tensor:
    if isinstance(x, _DeferredNorm):
        return projections.norm_project(x.x.contiguous(), x.norm, group)
    if group.is_w4a4 and decode_sized(x):
        return projections.oproj_project(x.contiguous(), group)
    return group(x)


def project_qkv(
    attention: _PatchedAttention, x: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v, with the norm and RoPE applied to q and k."""
    if not _decoding(x) or (attention.head_dim != HEAD_DIM and isinstance(x, Tensor)):
        return original(attention, "project_qkv")(x, cos, sin)
    counts = [attention.num_heads, attention.num_kv_heads, attention.num_kv_heads]
    q, k, v = _project(x, attention.packed_qkv).unflatten(-1, (-1, HEAD_DIM)).split(counts, 2)
    cos, sin = (t.float().expand(*x.shape[:2], -1).contiguous() for t in (cos, sin))
    q, k = (
        kernel().rope(kernel().rmsnorm(part, norm.weight.detach(), norm.eps), cos, sin)
        for part, norm in ((q, attention.q_norm), (k, attention.k_norm))
    )
    return q, k, v


def project_qkv_cache(
    attention: _PatchedAttention,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Project one token for each row, store its k and v at `positions`, and return q."""
    if not _decoding(x) or attention.head_dim != HEAD_DIM:
        q, k, v = attention.project_qkv(x, cos, sin)
        rows = torch.arange(len(positions), device=positions.device)
        keys[rows, positions], values[rows, positions] = k[:, 0], v[:, 0]
        return q
    gammas = (attention.q_norm.weight.detach(), attention.k_norm.weight.detach())
    operands = (*gammas, cos, sin, positions, keys, values, attention.num_heads)
    return kernel().qkv_decode(_project(x, attention.packed_qkv), *operands, attention.q_norm.eps)


def mlp_forward(mlp: _PatchedMlp, x: Tensor) -> Tensor:
    """Run the MLP, with gate and up as one projection."""
    if not _decoding(x):
        return original(mlp)(x)
    gate_up = _project(x, mlp.packed_gate_up)
    if mlp.packed_down.is_w4a4:
        return projections.down_project(gate_up, mlp.packed_down)
    return mlp.down_proj(kernel().swiglu(gate_up))
