"""Runs one layer on thousands of positions at once, for prefill and for the NAR stage."""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from yue2_kernels.formats.byte_rows import FP8, ByteRows
from yue2_kernels.formats.groups import HalfLayer, LinearGroup
from yue2_kernels.formats.tiles import TiledLinear
from yue2_kernels.interfaces import Model, Norm
from yue2_kernels.kernels.loading import acoustic_kernel, kernel


def has_fp8(device: torch.device) -> bool:
    """Say whether the GPU multiplies FP8 numbers. Before sm89 they are widened first."""
    return torch.cuda.get_device_capability(device) >= (8, 9)


def attend(q: Tensor, cache: Tensor, causal: bool) -> Tensor:
    """Attend from q [queries, 16, 128] to keys and values [2, positions, 8, 128], through torch."""
    q, keys, values = (heads[None].transpose(1, 2) for heads in (q, *cache))
    out = F.scaled_dot_product_attention(q, keys, values, is_causal=causal, enable_gqa=True)
    return out[0].transpose(0, 1)


class Angles(NamedTuple):
    """RoPE's angles for some positions, as `qkv_decode` takes them when each position is a row."""

    cos: Tensor
    sin: Tensor
    zeros: Tensor  # Each row's position in its own cache of one entry.

    @classmethod
    def at(cls, model: Model, positions: Tensor) -> "Angles":
        cos, sin = model.model.rotary_emb(positions[:, None])
        return cls(cos, sin, positions * 0)


class _Matrix(NamedTuple):
    """A group's weights: BF16, or one byte each with a scale for each row."""

    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def of(cls, group: LinearGroup) -> "_Matrix":
        if isinstance(first := group.layers[0], ByteRows):
            values, scales = group.tensor("values"), group.tensor("scale_bits")
            return cls(values.view(first.value_type), scales.view(torch.float32))
        if isinstance(first, TiledLinear):
            rows = sum(cast(TiledLinear, layer).out_features for layer in group.layers)
            return cls(first.dequantized(rows))
        return cls(group.tensor("weight"))

    def project(
        self, x: Tensor, norm: Norm | None = None, swiglu: bool = False, onto: Tensor | None = None
    ) -> Tensor:
        """Multiply x, after a norm or a SwiGLU. The result is added to `onto`, if that is given."""
        weight, scales = self
        gamma, eps = (norm.weight.detach(), norm.eps) if norm else (None, 0.0)
        if scales is not None and weight.dtype == FP8 and has_fp8(x.device):
            rows, row_scales = acoustic_kernel().quantize_fp8(x, gamma, eps, swiglu)
            out = torch._scaled_mm(
                rows, weight.T, row_scales, scales[None], out_dtype=x.dtype, use_fast_accum=True
            )
            return out if onto is None else onto.add_(out)
        if norm:
            x = kernel().rmsnorm(x, gamma, eps)
        if swiglu:
            x = kernel().swiglu(x)
        if scales is not None:
            weight = acoustic_kernel().widen_rows(weight, scales)
        return F.linear(x, weight) if onto is None else onto.addmm_(x, weight.T)


class FusedLayer:
    """Half of a layer with grouped projections and fused norms. Tiles are dequantized once."""

    def __init__(self, half: HalfLayer) -> None:
        self._half = half
        self._qkv, self._output, self._gate_up, self._down = map(_Matrix.of, half.groups())

    def project_qkv(self, x: Tensor, angles: Angles, new: Tensor) -> Tensor:
        """Return the queries of x, and write its keys and values to `new`, [2, len(x), 8, 128]."""
        attention = self._half.attention
        gammas = attention.q_norm.weight.detach(), attention.k_norm.weight.detach()
        rest = (*gammas, *angles, *new[:, :, None], attention.num_heads, attention.q_norm.eps)
        qkv = self._qkv.project(x, self._half.attention_norm)
        return kernel().qkv_decode(qkv[:, None], *rest)[:, 0]

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Add the projection of attention's result to x in place, and then the MLP's output."""
        self._output.project(attended.flatten(1).contiguous(), onto=x)
        self._down.project(self._gate_up.project(x, self._half.mlp_norm), swiglu=True, onto=x)
