"""An experiment that runs the NAR layers' norms, RoPE and SwiGLU through `torch.compile`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from yue2_kernels import reference
from yue2_kernels.interfaces import Attention, Mlp, Model, Norm
from yue2_kernels.layerwise.state import original, override, state_of


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=True)


def _norm_and_rope(x: Tensor, gamma: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return reference.rope(reference.rmsnorm(x, gamma, eps), cos.unsqueeze(2), sin.unsqueeze(2))


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _norm(norm: Norm, x: Tensor) -> Tensor:
    if not state_of(norm).nar_compile:
        return original(norm)(x)
    return _compiled(reference.rmsnorm)(x, norm.weight, norm.eps)


def _project_qkv(attention: Attention, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if not state_of(attention).nar_compile:
        return original(attention, "project_qkv")(x, cos, sin)
    linears = (attention.get_submodule(f"{name}_proj") for name in "qkv")
    q, k, v = (linear(x).unflatten(-1, (-1, attention.head_dim)) for linear in linears)
    q, k = (
        _compiled(_norm_and_rope)(heads, norm.weight, norm.eps, cos, sin)
        for heads, norm in ((q, attention.q_norm), (k, attention.k_norm))
    )
    return q, k, v


def _mlp(mlp: Mlp, x: Tensor) -> Tensor:
    if not state_of(mlp).nar_compile:
        return original(mlp)(x)
    return mlp.down_proj(_compiled(_gated)(mlp.gate_proj(x), mlp.up_proj(x)))


def install_nar_compile(model: Model, enabled: bool = True) -> None:
    """Turn the experiment on or off. It changes the latents slightly."""
    state_of(model).nar_compile = bool(enabled)
    for layer in model.model.layers if enabled else ():
        override(layer.nar_input_layernorm, forward=_norm)
        override(layer.nar_pre_mlp_layernorm, forward=_norm)
        override(layer.nar_self_attn, project_qkv=_project_qkv)
        override(layer.nar_mlp, forward=_mlp)
