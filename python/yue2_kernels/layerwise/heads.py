"""Computes the output head only for the tokens that a phase can emit, and quantizes it.

The embedding's INT8 form is here too, as it is the same kind of table.
"""

from types import SimpleNamespace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels import reference
from yue2_kernels.formats import w4a4
from yue2_kernels.formats.byte_rows import ByteRows
from yue2_kernels.formats.groups import LinearGroup, int_mm
from yue2_kernels.interfaces import Model
from yue2_kernels.kernels.loading import fused_kernel
from yue2_kernels.layerwise.projections import one_launch
from yue2_kernels.layerwise.state import decode_sized, fits_kernels, original, override, state_of
from yue2_kernels.vocabulary import ABC, PHASES, SEMANTIC, Phase

# The INT8 kernels take widths that are multiples of this.
_INT8_WIDTH_STEP = 64
_DEFAULTS = SimpleNamespace(w8a8=False)


def use_w8a8_head_kernel(enabled: bool = True, model: Model | None = None) -> None:
    """Choose `gemv_w8a8` over `torch._int_mm`, for one model or for all that have no choice set."""
    (_DEFAULTS if model is None else state_of(model)).w8a8 = bool(enabled)


def head_format(head: nn.Linear) -> str | None:
    """Return "w4" or "int8" for a quantized head, and None for a BF16 one."""
    return next((kind for kind in ("w4", "int8") if hasattr(head, f"{kind}_heads")), None)


def has_bf16(head: nn.Linear) -> bool:
    """Say whether the head still has its BF16 weight."""
    return len(head.weight) > 1


@torch.inference_mode(False)
def _free_weight(module: nn.Linear | nn.Embedding) -> None:
    """Free all rows but one, from which YuE2 reads the device and the dtype."""
    module.weight = nn.Parameter(module.weight.detach()[:1].clone(), requires_grad=False)


def _install_heads(model: Model, kind: str, config: w4a4.QuantConfig, drop_bf16: bool) -> None:
    head, needed = model.lm_head, SEMANTIC.spans[-1].stop
    if not hasattr(head, f"{kind}_heads"):
        if not has_bf16(head):
            raise ValueError("the BF16 head was dropped by an earlier conversion; reload the model")
        if len(weight := head.weight.detach()) < needed or head.bias is not None:
            raise ValueError(f"lm_head must have at least {needed} rows and no bias")
        subsets = {
            phase.name: w4a4.quantize(phase.select(weight, 0), config, phase.name)
            if kind == "w4"
            else ByteRows([weight[span] for span in phase.spans])
            for phase in PHASES
        }
        state_of(model)
        head.add_module(f"{kind}_heads", nn.ModuleDict(subsets))
        override(head, forward=head_forward)
    if drop_bf16:
        _free_weight(head)


def install_int8_heads(model: Model, *, drop_bf16: bool = True) -> None:
    """Quantize the head's rows for each phase to INT8."""
    _install_heads(model, "int8", None, drop_bf16)


def install_w4_heads(
    model: Model, quant_config: w4a4.QuantConfig, *, drop_bf16: bool = True
) -> None:
    """Quantize the head's rows for each phase to W4A4, with OrbitQuant's settings."""
    _install_heads(model, "w4", quant_config, drop_bf16)


def install_int8_embed(model: Model) -> None:
    """Quantize the embedding to INT8, and free its BF16 weight."""
    embedding = model.model.embed_tokens
    if not hasattr(embedding, "int8_rows"):
        embedding.int8_rows = ByteRows([embedding.weight])
        _free_weight(embedding)
        override(embedding, forward=_embed)


def _embed(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
    rows = cast(ByteRows, embedding.int8_rows)
    scaled = torch.embedding(rows.values, tokens) * torch.embedding(rows.scales[:, None], tokens)
    return scaled.to(embedding.weight.dtype)


def phase_logits(head: nn.Linear, x: Tensor, phase: Phase) -> Tensor:
    """Compute the logits of a phase's tokens alone."""
    if kind := head_format(head):
        subset = head.get_submodule(f"{kind}_heads.{phase.name}")
        if isinstance(subset, ByteRows):
            return _int8_logits(head, x, subset)[..., : phase.size]
        if w4a4.is_w4a4(subset) and decode_sized(x):
            return one_launch(x.contiguous(), None, None, LinearGroup(subset))[0]
        return subset(x)
    if phase is ABC and "abc_crop" not in state_of(head).flags:
        return phase.select(original(head)(x))
    # cuBLAS is faster on a multiple of eight rows.
    first, stop = phase.spans[0].start, phase.spans[-1].stop
    return phase.select(F.linear(x, head.weight[first : stop + (first - stop) % 8]), first=first)


def _int8_logits(head: nn.Linear, x: Tensor, weight: ByteRows) -> Tensor:
    chosen = state_of(head).w8a8
    on_gpu = fits_kernels(x) and x.shape[-1] % _INT8_WIDTH_STEP == 0
    rows, scales = (fused_kernel() if on_gpu else reference).quantize_rows_int8(x.contiguous())
    if on_gpu and decode_sized(x) and (_DEFAULTS.w8a8 if chosen is None else chosen):
        out = fused_kernel().gemv_w8a8(rows, scales, weight.values, weight.scales)
    else:
        out = (int_mm(rows, weight.values) * (scales[:, None] * weight.scales)).to(x.dtype)
    return out.view(*x.shape[:-1], -1)


def full_logits(head: nn.Linear, x: Tensor, phase: Phase | None) -> Tensor:
    """Compute logits as wide as the vocabulary, for one phase or for both.

    Tokens outside the phase get 0 and not minus infinity, because guidance subtracts logits.
    """
    whole = phase is None or (phase is ABC and "abc_crop" not in state_of(head).flags)
    if whole and not head_format(head):
        return original(head)(x)
    full = x.new_zeros(*x.shape[:-1], head.out_features)
    for subset in (phase,) if phase else PHASES:
        subset.place(phase_logits(head, x, subset), full)
    return full


def head_forward(head: nn.Linear, x: Tensor) -> Tensor:
    """Compute the phase that `head._semantic_phase` names, or both if it is not set."""
    semantic = getattr(head, "_semantic_phase", None)
    return full_logits(head, x, None if semantic is None else SEMANTIC if semantic else ABC)
