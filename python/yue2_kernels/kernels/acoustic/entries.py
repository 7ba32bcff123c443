"""The kernels of the NAR stage and the VAE."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

__all__ = ["attend_fp8", "empty_key_tiles", "pack_key_tiles", "quantize_fp8", "snake", "widen_rows"]

_TILE_KEYS, _KEY_TILE_BYTES = 128, 33792


def _fake_fp8(x: Tensor, _gamma: object, _eps: float, swiglu: bool) -> tuple[Tensor, Tensor]:
    rows = x.numel() // x.shape[-1]
    values = x.new_empty((rows, x.shape[-1] // (1 + swiglu)), dtype=torch.uint8)
    return values, x.new_empty((rows, 1), dtype=torch.float32)


_ops = torch.ops.yue2_acoustic
if not hasattr(_ops, "snake"):
    torch.ops.load_library(str(Path(__file__).with_name("libacoustic.so")))
    torch.library.register_fake("yue2_acoustic::quantize_fp8", _fake_fp8)
    for _op, _fake in {
        "attend_fp8": lambda x, *_: torch.empty_like(x),
        "pack_key_tiles": lambda x, *_: None,
        "snake": lambda x, *_: torch.empty_like(x),
        "widen_rows": lambda x, *_: torch.empty_like(x, dtype=torch.bfloat16),
    }.items():
        torch.library.register_fake(f"yue2_acoustic::{_op}", _fake)


def quantize_fp8(
    x: Tensor, gamma: Tensor | None = None, eps: float = 0.0, swiglu: bool = False
) -> tuple[Tensor, Tensor]:
    """Round x, its RMS norm or its halves' SwiGLU to E4M3. Also return the scales, [rows, 1]."""
    values, scales = _ops.quantize_fp8(x, gamma, eps, swiglu)
    return values.view(torch.float8_e4m3fn), scales


def widen_rows(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply INT8 or E4M3 rows by their FP32 scales, and return BF16."""
    if values.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise RuntimeError(f"widen_rows: values must be INT8 or E4M3, not {values.dtype}")
    return _ops.widen_rows(values.view(torch.uint8), scales, values.dtype != torch.int8)


def empty_key_tiles(lengths: Sequence[int], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """Allocate tiles for several runs of positions. Return all of them, and each run's own."""
    counts = [-(-length // _TILE_KEYS) for length in lengths]
    tiles = torch.empty(sum(counts), 8, _KEY_TILE_BYTES, dtype=torch.uint8, device=device)
    return tiles, list(tiles.split(counts))


def pack_key_tiles(keys: Tensor, values: Tensor, tiles: Tensor) -> None:
    """Round BF16 keys to INT8 and values to E4M3, both [positions, 8, 128], into a run's tiles."""
    _ops.pack_key_tiles(keys, values, tiles)


def attend_fp8(q: Tensor, tiles: Tensor) -> Tensor:
    """Attend from BF16 q [queries, 16, 128] to every position of the tiles, without a mask."""
    return _ops.attend_fp8(q, tiles)


def snake(x: Tensor, bias: Tensor, residual: Tensor | None, alpha: Tensor, gain: Tensor) -> Tensor:
    """Add `bias` and `residual` to x in place, and return x + gain sin(alpha x)^2.

    All are FP32, with the channels last.
    """
    return _ops.snake(x, bias, residual, alpha, gain)
