"""An RMS norm folded into OrbitQuant's activation quantizer."""

from pathlib import Path

import torch
from torch import Tensor

__all__ = ["rmsquant"]


def _fake(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows = x.numel() // x.shape[-1]
    return x.new_empty((rows, 1024), dtype=torch.uint8), x.new_empty(rows, dtype=torch.float32)


if not hasattr(torch.ops.yue2_rms, "rmsquant"):
    torch.ops.load_library(str(Path(__file__).with_name("librms.so")))
    torch.library.register_fake("yue2_rms::rmsquant", _fake)


def rmsquant(
    x: Tensor,
    gamma: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
) -> tuple[Tensor, Tensor]:
    """Quantize the RMS norm of x. Return the packed 4-bit indices and each row's norm."""
    return torch.ops.yue2_rms.rmsquant(x, gamma, perm, signs, boundaries, rms_eps, act_eps)
