"""The NAR layers' projections in one byte a weight, and their products in any format."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels import reference
from yue2_kernels.linear import joined, projections_of
from yue2_kernels.loading import acoustic_kernel, kernel
from yue2_kernels.state import Module

_DTYPES = {"nar_fp8": torch.float8_e4m3fn, "nar_int8": torch.int8}
_LARGEST_FP8 = 448


class ByteLinear(nn.Module):
    """FP8 or INT8 rows with a scale each, held as integers so that `model.to(dtype)` skips them."""

    value_bits: Tensor
    scale_bits: Tensor

    def __init__(self, weight: Tensor, kind: str) -> None:
        super().__init__()
        self.kind, (self.out_features, self.in_features) = kind, weight.shape
        if weight.is_meta:
            values = torch.empty_like(weight, dtype=torch.int8)
            scales = weight.new_empty(len(weight), dtype=torch.float32)
        elif kind == "nar_int8":
            values, scales = reference.quantize_rows_int8(weight)
        else:
            scales = weight.float().abs().amax(-1).clamp_min(1e-12) / _LARGEST_FP8
            values = (weight / scales[:, None]).to(_DTYPES[kind])
        self.register_buffer("value_bits", values.view(torch.int8))
        self.register_buffer("scale_bits", scales.view(torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        values = self.value_bits.view(_DTYPES[self.kind]).float()
        return F.linear(x, (values * self.scale_bits.view(torch.float32)[:, None]).to(x.dtype))


def nar_format(model: Module) -> str | None:
    """The flag that converted the NAR layers, if any did."""
    mlp = getattr(model.model.layers[-1], "nar_mlp", None)
    return mlp.down_proj.kind if mlp and isinstance(mlp.down_proj, ByteLinear) else None


@torch.inference_mode(False)
@torch.no_grad()
def convert_nar(model: Module, kind: str, device: torch.device | None) -> None:
    """One matrix at a time visits `device`. After an interruption, a repeat does the rest."""
    for layer in model.model.layers:
        for parent, name in projections_of(layer.nar_self_attn, layer.nar_mlp):
            if isinstance(dense := getattr(parent, name), nn.Linear):
                converted = ByteLinear(dense.weight.to(device), kind)
                setattr(parent, name, converted.to(dense.weight.device).eval())


def _bf16_weight(linears: Sequence[Module]) -> Tensor:
    if not isinstance(linears[0], ByteLinear):
        return joined([linear.weight for linear in linears])
    rows = [linear.out_features for linear in linears]
    out = linears[0].value_bits.new_empty(sum(rows), linears[0].in_features, dtype=torch.bfloat16)
    for linear, part in zip(linears, out.split(rows), strict=True):
        torch.mul(linear.value_bits, linear.scale_bits.view(torch.float32)[:, None], out=part)
    return out


def project(
    x: Tensor,
    linears: Sequence[Module],
    *,
    norm: Module = None,
    swiglu: bool = False,
    onto: Tensor | None = None,
) -> Tensor:
    """The linears' outputs side by side, after a norm or a SwiGLU; added to `onto`, if given."""
    gamma, eps = (norm.weight.detach(), norm.eps) if norm else (None, 0.0)
    if getattr(linears[0], "kind", None) == "nar_fp8":
        rows, row_scales = acoustic_kernel().quantize_fp8(x, gamma, eps, swiglu)
        weight = joined([linear.value_bits for linear in linears]).view(torch.float8_e4m3fn)
        scales = joined([linear.scale_bits for linear in linears]).view(torch.float32)
        out = torch._scaled_mm(
            rows, weight.T, row_scales, scales[None], out_dtype=x.dtype, use_fast_accum=True
        )
        return out if onto is None else onto.add_(out)
    if norm:
        x = kernel().rmsnorm(x, gamma, eps)
    if swiglu:
        x = kernel().swiglu(x)
    weight = _bf16_weight(linears)
    return F.linear(x, weight) if onto is None else onto.addmm_(x, weight.T)
