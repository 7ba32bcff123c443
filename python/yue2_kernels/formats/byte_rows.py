"""Matrices of one byte a weight, INT8 or FP8, with a scale for each row.

The output heads, the embedding and the NAR layers use this format.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels import reference

FP8 = torch.float8_e4m3fn
# Bounds the FP32 copy that quantizing makes.
_ROWS_AT_ONCE = 8192


def _quantize_rows_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.float().abs().amax(-1).clamp_min(1e-12) / torch.finfo(FP8).max
    return (rows / scales[:, None]).to(FP8).view(torch.int8), scales


class ByteRows(nn.Module):
    """The rows of `parts` in order, padded with zeros to a multiple of eight for `torch._int_mm`.

    Both buffers are held as integers, so that `model.to(dtype)` does not round them.
    """

    values: Tensor
    scale_bits: Tensor

    @torch.inference_mode(False)
    def __init__(self, parts: Sequence[Tensor], dtype: torch.dtype = torch.int8) -> None:
        super().__init__()
        self.value_type, rows = dtype, sum(map(len, parts))
        quantize = _quantize_rows_fp8 if dtype == FP8 else reference.quantize_rows_int8
        values = parts[0].new_zeros((rows + -rows % 8, parts[0].shape[1]), dtype=torch.int8)
        scales = values.new_ones(len(values), dtype=torch.float32)
        at = 0
        chunks = (chunk for part in parts for chunk in part.detach().split(_ROWS_AT_ONCE))
        for chunk in () if values.is_meta else chunks:
            span = slice(at, at := at + len(chunk))
            values[span], scales[span] = quantize(chunk)
        self.register_buffer("values", values)
        self.register_buffer("scale_bits", scales.view(torch.int32))
        self.eval()

    @property
    def scales(self) -> Tensor:
        return self.scale_bits.view(torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        """Act as a linear layer, in the dtype of x."""
        weight = self.values.view(self.value_type).float() * self.scales[:, None]
        return F.linear(x, weight.to(x.dtype))
