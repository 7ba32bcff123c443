"""W4A4 and W8A8 quantizers and products.

`virtual_threads` of 256 or 512 sums a plain row of 2048 in OrbitQuant's order, so that its
indices and norms match that library's bit for bit. 0 takes the fastest order.
"""

from pathlib import Path

import torch
from torch import Tensor

__all__ = [
    "fused_gemv",
    "fused_gemv2",
    "gemv_w4a4",
    "gemv_w8a8",
    "quantize_rows_int8",
    "rmsquant_add",
    "wq_plain",
    "wq_rms",
    "wq_swiglu",
]

Pair = tuple[Tensor, Tensor]


def _rows(x: Tensor, width: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return x.new_empty((x.numel() // x.shape[-1], width), dtype=dtype)


def _quantized(x: Tensor, width: int, dtype: torch.dtype = torch.uint8) -> Pair:
    values = _rows(x, width, dtype)
    return values, x.new_empty(values.shape[0], dtype=torch.float32)


def _fake_fused_gemv(x: Tensor, *rest: Tensor) -> Pair:
    row_norms, h, swiglu = rest[8], rest[13], rest[15]
    out = _rows(x, row_norms.numel() // (2 if swiglu else 1))
    return out, x.new_empty(0 if h is None else x.shape)


_ops = torch.ops.yue2_fused
if not hasattr(_ops, "fused_gemv"):
    torch.ops.load_library(str(Path(__file__).with_name("libfused.so")))
    torch.library.register_fake("yue2_fused::fused_gemv", _fake_fused_gemv)
    for _op, _fake in {
        "wq_rms": lambda x, *_: _quantized(x, x.shape[-1] // 2),
        "wq_plain": lambda x, *_: _quantized(x, x.shape[-1] // 2),
        "wq_swiglu": lambda gu, *_: _quantized(gu, gu.shape[-1] // 4),
        "rmsquant_add": lambda x, *_: (*_quantized(x, x.shape[-1] // 2), x.new_empty(x.shape)),
        "gemv_w4a4": lambda packed, *rest: _rows(packed, rest[2].numel()),
        "quantize_rows_int8": lambda x, *_: _quantized(x, x.shape[-1], torch.int8),
        "gemv_w8a8": lambda q, *rest: _rows(q, rest[2].numel()),
    }.items():
        torch.library.register_fake(f"yue2_fused::{_op}", _fake)


def fused_gemv(
    x: Tensor,
    gamma: Tensor | None,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
    inv_sqrt_block: float,
    packed_w: Tensor,
    row_norms: Tensor,
    ac: Tensor,
    wc: Tensor,
    asc: float,
    wsc: float,
    virtual_threads: int = 256,
) -> Tensor:
    """Quantize 1 to 8 rows, with an RMS norm if gamma is given, and multiply them."""
    quantizer = (perm, signs, boundaries, rms_eps, act_eps, inv_sqrt_block)
    weight = (packed_w, row_norms, ac, wc, asc, wsc)
    return fused_gemv2(x, gamma, *quantizer, *weight, virtual_threads=virtual_threads)[0]


def fused_gemv2(
    x: Tensor,
    gamma: Tensor | None,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
    inv_sqrt_block: float,
    packed_w: Tensor,
    row_norms: Tensor,
    ac: Tensor,
    wc: Tensor,
    asc: float,
    wsc: float,
    h: Tensor | None = None,
    virtual_threads: int = 256,
    swiglu: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Do the same for x + h, and also return that sum. `swiglu` applies SwiGLU to the product."""
    quantizer = (perm, signs, boundaries, rms_eps, act_eps, inv_sqrt_block)
    weight = (packed_w, row_norms, ac, wc, asc, wsc)
    out, x_new = _ops.fused_gemv(x, gamma, *quantizer, *weight, h, virtual_threads, swiglu)
    return out, None if h is None else x_new


def gemv_w4a4(
    packed: Tensor,
    norms: Tensor,
    packed_w: Tensor,
    row_norms: Tensor,
    ac: Tensor,
    wc: Tensor,
    asc: float,
    wsc: float,
    bias: Tensor | None = None,
) -> Tensor:
    """Multiply 1 to 8 rows that are already quantized. Codes lie in [-127, 127]."""
    return _ops.gemv_w4a4(packed, norms, packed_w, row_norms, ac, wc, asc, wsc, bias)


def rmsquant_add(
    x: Tensor,
    h: Tensor,
    gamma: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Do what `wq_rms` does for x + h, and also return that sum."""
    return _ops.rmsquant_add(x, h, gamma, perm, signs, boundaries, rms_eps, act_eps)


def wq_rms(
    x: Tensor,
    gamma: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
) -> Pair:
    """Quantize the RMS norm of x. Return the packed 4-bit indices and each row's norm."""
    return _ops.wq_rms(x, gamma, perm, signs, boundaries, rms_eps, act_eps)


def wq_plain(
    x: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    act_eps: float,
    inv_sqrt_block: float,
    virtual_threads: int = 256,
) -> Pair:
    """Quantize x. Return the packed 4-bit indices and each row's norm."""
    return _ops.wq_plain(x, perm, signs, boundaries, act_eps, inv_sqrt_block, virtual_threads)


def wq_swiglu(
    gu: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    act_eps: float,
    inv_sqrt_block: float,
) -> Pair:
    """Quantize the SwiGLU of `gu`. Return the packed 4-bit indices and each row's norm."""
    return _ops.wq_swiglu(gu, perm, signs, boundaries, act_eps, inv_sqrt_block)


def quantize_rows_int8(x: Tensor) -> Pair:
    """Round each row to INT8. Return the values and each row's scale."""
    return _ops.quantize_rows_int8(x)


def gemv_w8a8(q: Tensor, s: Tensor, rows: Tensor, scale: Tensor) -> Tensor:
    """Multiply 1 to 8 INT8 rows `q`, with scales `s`, by INT8 weight rows with scales `scale`."""
    return _ops.gemv_w8a8(q, s, rows, scale)
