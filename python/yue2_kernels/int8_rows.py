"""Matrices stored as INT8 with a scale a row: the heads' weights, and the embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from yue2_kernels import reference
from yue2_kernels.state import Module, override

# Bounds the FP32 copy that quantizing makes.
_BUILD_ROWS = 8192


class Int8Rows(nn.Module):
    """The parts' rows in order, padded with zeros to a multiple of eight for `torch._int_mm`."""

    values: Tensor
    scale_bits: Tensor

    @torch.inference_mode(False)
    def __init__(self, parts: Sequence[Tensor]) -> None:
        super().__init__()
        rows = sum(map(len, parts))
        values = parts[0].new_zeros((rows + -rows % 8, parts[0].shape[1]), dtype=torch.int8)
        scales = values.new_ones(len(values), dtype=torch.float32)
        at = 0
        chunks = (chunk for part in parts for chunk in part.detach().split(_BUILD_ROWS))
        for chunk in () if values.is_meta else chunks:
            span = slice(at, at := at + len(chunk))
            values[span], scales[span] = reference.quantize_rows_int8(chunk)
        self.register_buffer("values", values)
        # As integers, so that `model.to(dtype)` does not round them.
        self.register_buffer("scale_bits", scales.view(torch.int32))

    @property
    def scales(self) -> Tensor:
        return self.scale_bits.view(torch.float32)


@torch.inference_mode(False)
def keep_one_row(module: Module) -> None:
    """Free a weight. One row stays, because YuE2 reads the device and dtype from it."""
    module.weight = nn.Parameter(module.weight.detach()[:1].clone(), requires_grad=False)


def install_int8_embed(model: Module) -> None:
    embedding = model.model.embed_tokens
    if not hasattr(embedding, "int8_rows"):
        embedding.int8_rows = Int8Rows([embedding.weight])
        keep_one_row(embedding)
        override(embedding, forward=_embed)


def _embed(embedding: Module, tokens: Tensor) -> Tensor:
    rows: Int8Rows = embedding.int8_rows
    scaled = torch.embedding(rows.values, tokens) * torch.embedding(rows.scales[:, None], tokens)
    return scaled.to(embedding.weight.dtype)
