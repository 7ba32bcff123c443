"""BF16 norms, RoPE and SwiGLU, which round where public YuE2 rounds."""

from pathlib import Path

import torch
from torch import Tensor

__all__ = ["qkv_decode", "rmsnorm", "rope", "swiglu"]

_ops = torch.ops.yue2_fast
if not hasattr(_ops, "rope"):
    torch.ops.load_library(str(Path(__file__).with_name("libfast.so")))
    for _op, _fake in {
        "rmsnorm": lambda x, *_: x.new_empty(x.shape),
        "rope": lambda x, *_: x.new_empty(x.shape),
        "swiglu": lambda gu: gu.new_empty((*gu.shape[:-1], gu.shape[-1] // 2)),
        "qkv_decode": lambda qkv, *rest: qkv.new_empty((qkv.shape[0], 1, rest[-2], 128)),
    }.items():
        torch.library.register_fake(f"yue2_fast::{_op}", _fake)


def rmsnorm(x: Tensor, gamma: Tensor, eps: float, h: Tensor | None = None) -> Tensor:
    """Compute the RMS norm of x, or of x + h, over 128 or 2048 values."""
    return _ops.rmsnorm(x, gamma, eps, h)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotate-half RoPE to x [B, T, heads, 128], with FP32 cos and sin [B, T, 1, 64]."""
    return _ops.rope(x, cos, sin)


def swiglu(gu: Tensor) -> Tensor:
    """Compute silu(gate) * up, where `gu` holds gate and then up."""
    return _ops.swiglu(gu)


def qkv_decode(
    qkv: Tensor,
    q_gamma: Tensor,
    k_gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    num_heads: int,
    eps: float,
) -> Tensor:
    """Norm and rotate q and k, store k and v at `positions`, and return q."""
    return _ops.qkv_decode(qkv, q_gamma, k_gamma, cos, sin, positions, keys, values, num_heads, eps)
