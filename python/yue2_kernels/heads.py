"""The output head, computed only for the rows that a phase can emit."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels import reference
from yue2_kernels.int8_rows import Int8Rows, keep_one_row
from yue2_kernels.linear import Linear, int_mm, is_w4a4
from yue2_kernels.loading import fused_kernel
from yue2_kernels.projections import one_launch
from yue2_kernels.state import Module, decode_sized, on_gpu, original, override, state_of
from yue2_kernels.vocabulary import ABC, PHASES, SEMANTIC, Phase

_INT8_WIDTH_STEP = 64


@dataclass
class _Defaults:
    w8a8: bool = False


_DEFAULTS = _Defaults()


def use_w8a8_head_kernel(enabled: bool, model: Module = None) -> None:
    """Pick gemv_w8a8 over `torch._int_mm`, for one model or for all that have no choice set."""
    (_DEFAULTS if model is None else state_of(model)).w8a8 = bool(enabled)


def converted(head: Module) -> str | None:
    """Which subsets the head uses: "w4", "int8", or None for BF16."""
    return next((kind for kind in ("w4", "int8") if hasattr(head, f"{kind}_heads")), None)


def has_bf16(head: Module) -> bool:
    return len(head.weight) > 1


def _source_weight(model: Module) -> Tensor:
    head, needed = model.lm_head, SEMANTIC.spans[-1].stop
    if not has_bf16(head):
        raise ValueError("the BF16 head was dropped by an earlier conversion; reload the model")
    if len(head.weight) < needed or head.bias is not None:
        raise ValueError(f"lm_head must have at least {needed} rows and no bias")
    weight: Tensor = head.weight.detach()
    return weight


def _adopt(model: Module, kind: str, subsets: dict[str, nn.Module]) -> None:
    state_of(model)
    model.lm_head.add_module(f"{kind}_heads", nn.ModuleDict(subsets))
    override(model.lm_head, forward=head_forward)


def install_int8_heads(model: Module, *, drop_bf16: bool = True) -> None:
    if not hasattr(model.lm_head, "int8_heads"):
        weight = _source_weight(model)
        _adopt(
            model, "int8", {p.name: Int8Rows([weight[span] for span in p.spans]) for p in PHASES}
        )
    if drop_bf16:
        keep_one_row(model.lm_head)


def install_w4_heads(model: Module, quant_config: Module, *, drop_bf16: bool = True) -> None:
    """`quant_config` is an OrbitQuantConfig or a dict of its fields."""
    if not hasattr(model.lm_head, "w4_heads"):
        weight = _source_weight(model)
        subsets = {p.name: quantize_w4(p.select(weight, 0), quant_config, p.name) for p in PHASES}
        _adopt(model, "w4", subsets)
    if drop_bf16:
        keep_one_row(model.lm_head)


def quantize_w4(weight: Tensor, config: Module, name: str) -> nn.Module:
    """An OrbitQuant layer, on the weight's device. `config` may be None for the default."""
    from orbitquant.config import OrbitQuantConfig  # noqa: PLC0415 - optional
    from orbitquant.layers import OrbitQuantLinear  # noqa: PLC0415

    if config is None or isinstance(config, Mapping):
        config = OrbitQuantConfig.from_dict(dict(config or {}))
    with torch.inference_mode(False):
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
        return OrbitQuantLinear.from_linear(layer, config=config, module_name=name).eval()


def phase_logits(head: Module, x: Tensor, phase: Phase) -> Tensor:
    """The logits of a phase's tokens alone."""
    kind = converted(head)
    if kind == "w4":
        layer = head.w4_heads[phase.name]
        if is_w4a4(layer) and decode_sized(x):
            return one_launch(x.contiguous(), None, None, Linear(layer))[0]
        return layer(x)
    if kind == "int8":
        return _int8_logits(head, x, head.int8_heads[phase.name])[..., : phase.size]
    if phase is ABC and "abc_crop" not in state_of(head).flags:
        return phase.select(original(head)(x))
    # cuBLAS is faster on a multiple of eight rows.
    first, stop = phase.spans[0].start, phase.spans[-1].stop
    return phase.select(F.linear(x, head.weight[first : stop + (first - stop) % 8]), first=first)


def _int8_logits(head: Module, x: Tensor, weight: Int8Rows) -> Tensor:
    chosen = state_of(head).w8a8
    ours = on_gpu(x) and x.shape[-1] % _INT8_WIDTH_STEP == 0
    q, s = (fused_kernel() if ours else reference).quantize_rows_int8(x.contiguous())
    if ours and decode_sized(x) and (_DEFAULTS.w8a8 if chosen is None else chosen):
        out: Tensor = fused_kernel().gemv_w8a8(q, s, weight.values, weight.scales)
    else:
        out = (int_mm(q, weight.values) * (s[:, None] * weight.scales)).to(x.dtype)
    return out.view(*x.shape[:-1], -1)


def full_logits(head: Module, x: Tensor, phase: Phase | None) -> Tensor:
    """Logits as wide as the vocabulary. What is not computed is 0, as guidance subtracts them."""
    whole = phase is None or (phase is ABC and "abc_crop" not in state_of(head).flags)
    if whole and not converted(head):
        return original(head)(x)
    full = x.new_zeros(*x.shape[:-1], head.out_features)
    for subset in (phase,) if phase else PHASES:
        subset.place(phase_logits(head, x, subset), full)
    return full


def head_forward(head: Module, x: Tensor) -> Tensor:
    """`head._semantic_phase` picks the subset. Public YuE2 never sets it, and then gets both."""
    semantic = getattr(head, "_semantic_phase", None)
    return full_logits(head, x, None if semantic is None else SEMANTIC if semantic else ABC)
