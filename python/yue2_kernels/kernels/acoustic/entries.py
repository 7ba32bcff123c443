"""The kernels of the NAR stage and the VAE."""

from pathlib import Path

import torch
from torch import Tensor

__all__ = ["quantize_fp8", "snake"]


def _fake_fp8(x: Tensor, _gamma: object, _eps: float, swiglu: bool) -> tuple[Tensor, Tensor]:
    rows = x.numel() // x.shape[-1]
    values = x.new_empty((rows, x.shape[-1] // (1 + swiglu)), dtype=torch.uint8)
    return values, x.new_empty((rows, 1), dtype=torch.float32)


_ops = torch.ops.yue2_acoustic
if not hasattr(_ops, "snake"):
    torch.ops.load_library(str(Path(__file__).with_name("libacoustic.so")))
    torch.library.register_fake("yue2_acoustic::quantize_fp8", _fake_fp8)
    torch.library.register_fake("yue2_acoustic::snake", lambda x, *_: torch.empty_like(x))


def quantize_fp8(
    x: Tensor, gamma: Tensor | None = None, eps: float = 0.0, swiglu: bool = False
) -> tuple[Tensor, Tensor]:
    """Round x, its RMS norm or its halves' SwiGLU to E4M3. Also return the scales, [rows, 1]."""
    values, scales = _ops.quantize_fp8(x, gamma, eps, swiglu)
    return values.view(torch.float8_e4m3fn), scales


def snake(x: Tensor, bias: Tensor, residual: Tensor | None, alpha: Tensor, gain: Tensor) -> Tensor:
    """Add `bias` and `residual` to x in place, and return x + gain sin(alpha x)^2.

    All are FP32, with the channels last.
    """
    return _ops.snake(x, bias, residual, alpha, gain)
