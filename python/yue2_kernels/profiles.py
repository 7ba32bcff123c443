"""Puts the kernels into a model's autoregressive layers. Anything but decoding falls back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from yue2_kernels import heads, projections
from yue2_kernels.linear import Linear, grouped_projections
from yue2_kernels.loading import kernel
from yue2_kernels.reference import BLOCK, HEAD_DIM
from yue2_kernels.state import (
    Module,
    decode_sized,
    on_gpu,
    original,
    override,
    share_state,
    state_of,
)

PROFILES = ("reference", "exact", "fast", "memory")
_CACHING_PROFILES = ("fast", "memory")
_NORM_ROWS = 32


class _Unnormalized(NamedTuple):
    """Stands for a norm's result inside one layer, so that the projection can fold it in."""

    x: Tensor
    norm: Module

    @property
    def shape(self) -> torch.Size:
        return self.x.shape


def groups(layer: Module) -> tuple[Linear, Linear, Linear, Linear]:
    """A layer's qkv, o, gate_up and down."""
    qkv, output, gate_up, down = grouped_projections(layer.self_attn, layer.mlp)
    return Linear(*qkv), Linear(*output), Linear(*gate_up), Linear(*down)


def install(model: Module, profile: str, *, fuse_rms_quant: bool = False) -> None:
    """Patch the model. It is left as it was if this raises, and a repeat does nothing."""
    if profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(PROFILES)}, not {profile!r}")
    if profile == "reference" or state_of(model).profile != "reference":
        return
    try:
        grouped = [groups(layer) for layer in model.model.layers]
    except AttributeError as error:
        raise ValueError(f"this is not a YuE2 model: {error}") from None
    if heads.converted(model.lm_head):
        raise ValueError("install must come before the heads are converted; reload the model")
    if fuse_rms_quant and profile not in _CACHING_PROFILES:
        raise ValueError(f"fuse_rms_quant needs the fast or memory profile, not {profile!r}")
    normed = [linear for qkv, _, gate_up, _ in grouped for linear in (qkv, gate_up)]
    if fuse_rms_quant and not all(x.is_w4a4 and x.in_features == BLOCK for x in normed):
        raise ValueError("fuse_rms_quant needs W4A4 projections of 2048 inputs, without a bias")
    patch_model(model, profile, fuse_rms_quant)


def patch_model(model: Module, profile: str, fuse_rms_quant: bool) -> None:
    state = share_state(model, state_of(model))
    state.profile, state.fuse_rms_quant = profile, fuse_rms_quant
    for layer in model.model.layers:
        _patch_layer(layer, groups(layer), profile)
    override(model.model.norm, forward=norm_forward)
    override(model.lm_head, forward=heads.head_forward)
    model._compact_sampling = profile in _CACHING_PROFILES


def _patch_layer(layer: Module, linears: tuple[Linear, ...], profile: str) -> None:
    attention = layer.self_attn
    attention.packed_qkv, output, layer.mlp.packed_gate_up, layer.mlp.packed_down = linears
    override(layer, forward=_layer_forward)
    override(layer.mlp, forward=mlp_forward)
    override(attention, project_qkv=project_qkv)
    if profile in _CACHING_PROFILES:
        override(attention, project_qkv_cache=project_qkv_cache)
    norms = (
        layer.input_layernorm,
        layer.post_attention_layernorm,
        attention.q_norm,
        attention.k_norm,
    )
    for norm in norms:
        override(norm, forward=norm_forward)
    for group in linears:
        for linear in group.layers if group.is_w4a4 else ():
            override(linear, forward=_output_forward if group is output else _linear_forward)


def _layer_forward(layer: Module, *args: object, **kwargs: object) -> object:
    state = state_of(layer)
    state.deferring = (layer.input_layernorm, layer.post_attention_layernorm) * state.fuse_rms_quant
    try:
        return original(layer)(*args, **kwargs)
    finally:
        state.deferring = ()


def norm_forward(norm: Module, x: Tensor) -> Any:  # noqa: ANN401 - a Tensor, to all but our patches
    if decode_sized(x) and norm in state_of(norm).deferring:
        return _Unnormalized(x, norm)
    fits = x.shape[-1] in (HEAD_DIM, BLOCK) and norm.weight.dtype == x.dtype
    if fits and decode_sized(x, _NORM_ROWS):
        return kernel().rmsnorm(x.contiguous(), norm.weight.detach(), norm.eps)
    return original(norm)(x)


def _linear_forward(layer: Module, x: Tensor) -> Tensor:
    if state_of(layer).has_decoder and on_gpu(x):
        return Linear(layer).multiply_many(x)
    return original(layer)(x)


def _output_forward(layer: Module, x: Tensor) -> Tensor:
    if decode_sized(x):
        return projections.oproj_project(x.contiguous(), layer)
    return _linear_forward(layer, x)


def _decoding(x: Tensor | _Unnormalized) -> bool:
    return isinstance(x, _Unnormalized) or decode_sized(x)


def _project(x: Tensor | _Unnormalized, linear: Linear) -> Tensor:
    if isinstance(x, _Unnormalized):
        return projections.norm_project(x.x.contiguous(), x.norm, linear)
    if linear.is_w4a4 and decode_sized(x):
        return projections.plain_project(x.contiguous(), linear)
    return linear(x)


def project_qkv(attention: Module, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if not _decoding(x) or (attention.head_dim != HEAD_DIM and isinstance(x, Tensor)):
        return original(attention, "project_qkv")(x, cos, sin)
    counts = [attention.num_heads, attention.num_kv_heads, attention.num_kv_heads]
    q, k, v = _project(x, attention.packed_qkv).unflatten(-1, (-1, HEAD_DIM)).split(counts, 2)
    cos, sin = (t.float().expand(*x.shape[:2], -1).contiguous() for t in (cos, sin))
    fast = kernel()
    q, k = (
        fast.rope(fast.rmsnorm(heads, norm.weight.detach(), norm.eps), cos, sin)
        for heads, norm in ((q, attention.q_norm), (k, attention.k_norm))
    )
    return q, k, v


def project_qkv_cache(
    attention: Module,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Project one token a row, store its k and v at `positions`, and return q."""
    if not _decoding(x) or attention.head_dim != HEAD_DIM:
        q, k, v = attention.project_qkv(x, cos, sin)
        rows = torch.arange(len(positions), device=positions.device)
        keys[rows, positions], values[rows, positions] = k[:, 0], v[:, 0]
        return q
    gammas = (attention.q_norm.weight.detach(), attention.k_norm.weight.detach())
    qkv, eps = _project(x, attention.packed_qkv), attention.q_norm.eps
    return kernel().qkv_decode(
        qkv, *gammas, cos, sin, positions, keys, values, attention.num_heads, eps
    )


def mlp_forward(mlp: Module, x: Tensor) -> Tensor:
    if not _decoding(x):
        return original(mlp)(x)
    gate_up = _project(x, mlp.packed_gate_up)
    if mlp.packed_down.is_w4a4:
        return projections.down_project(gate_up, mlp.packed_down)
    return mlp.down_proj(kernel().swiglu(gate_up))
