"""The decoders' KV caches. Each writes and reads BF16 keys and values as [positions, 8, 128]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from yue2_kernels.formats import w4a8

HEADS, HEAD_DIM = 8, 128
_PAGE, _CAPACITY_STEP = 16, 64
_PAGE_VALUES = 2 * _PAGE * HEAD_DIM


class _Order(NamedTuple):
    """How a page's [16 positions, 128 dimensions] lie in memory; see kernels/blocks/page.cuh."""

    position_digits: tuple[int, ...]
    dimension_digits: tuple[int, ...]
    stored: tuple[int, ...]  # The digits of both, from the slowest in memory to the fastest.

    def split(self, plain: Tensor) -> Tensor:
        """[positions, heads, 128] as a view in the stored order, by head and page."""
        view = plain.view(-1, *self.position_digits, HEADS, *self.dimension_digits)
        head = 1 + len(self.position_digits)
        return view.movedim(head, 0).permute(0, 1, *(2 + digit for digit in self.stored))


_KEY_ORDER = _Order((2, 8), (4, 4, 2, 2, 2), (2, 4, 1, 3, 5, 0, 6))
_VALUE_ORDER = _Order((2, 4, 2), (8, 2, 8), (3, 5, 1, 0, 4, 2))


class DenseCache:
    """One tensor [rows, capacity, 8, 128] for each layer, as public YuE2's GraphAR has it."""

    def __init__(self, layers: int, rows: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        shape = (rows, capacity, HEADS, HEAD_DIM)
        self.keys, self.values = (
            [torch.empty(shape, dtype=torch.bfloat16, device=device) for _ in range(layers)]
            for _ in range(2)
        )

    def write(self, layer: int, row: int, keys: Tensor, values: Tensor) -> None:
        self.keys[layer][row, : len(keys)] = keys
        self.values[layer][row, : len(values)] = values

    def read(self, layer: int, row: int, keys: Tensor, values: Tensor) -> None:
        keys.copy_(self.keys[layer][row, : len(keys)])
        values.copy_(self.values[layer][row, : len(values)])


class PagedCache:
    """The token kernel's cache. In INT8, keys are rotated, and each key and value has a scale."""

    def __init__(
        self, layers: int, rows: int, capacity: int, device: torch.device, int8: bool
    ) -> None:
        self.capacity, self._int8 = capacity + -capacity % _CAPACITY_STEP, int8
        page_bytes = _PAGE_VALUES + 2 * _PAGE * 4 if int8 else 2 * _PAGE_VALUES
        shape = (rows, layers, HEADS, self.capacity // _PAGE, page_bytes)
        self.pages = torch.zeros(shape, dtype=torch.uint8, device=device)

    def write(self, layer: int, row: int, keys: Tensor, values: Tensor) -> None:
        if self._int8:
            keys = keys.float() @ w4a8.rotation(keys.device).T * HEAD_DIM**-0.5
        for given, (order, stored, ranges) in zip(
            (keys, values), self._halves(layer, row, len(keys)), strict=True
        ):
            plain = F.pad(given, (0, 0, 0, 0, 0, -len(given) % _PAGE)).contiguous()
            if self._int8:
                largest = plain.float().abs().amax(-1, keepdim=True)
                ranges.copy_(largest.view(-1, _PAGE, HEADS).movedim(-1, 0))
                plain = (plain * (127 / largest.clamp_min(1e-30))).round()
            source = order.split(plain)
            stored.view(source.shape).copy_(source)

    def read(self, layer: int, row: int, keys: Tensor, values: Tensor) -> None:
        for out, (order, stored, ranges) in zip(
            (keys, values), self._halves(layer, row, len(keys)), strict=True
        ):
            plain = stored.new_empty(stored.shape[1] * _PAGE, HEADS, HEAD_DIM)
            target = order.split(plain)
            target.copy_(stored.view(target.shape))
            plain = plain[: len(out)]
            if not self._int8:
                out.copy_(plain)
                continue
            gain = 1 / 127
            if out is keys:
                plain = plain.bfloat16() @ w4a8.rotation(out.device).bfloat16()
                gain *= HEAD_DIM**-0.5
            torch.mul(plain, (ranges.flatten(1).T * gain)[: len(out), :, None], out=out)

    def _halves(self, layer: int, row: int, length: int) -> list[tuple[_Order, Tensor, Tensor]]:
        """For keys and for values: their order, the numbers and, in INT8, the ranges."""
        pages = self.pages[row, layer, :, : -(-length // _PAGE)]
        numbers = pages.view(torch.int8 if self._int8 else torch.bfloat16)[..., :_PAGE_VALUES]
        ranges = pages.view(torch.float32)[..., -2 * _PAGE :]
        parts = (_KEY_ORDER, _VALUE_ORDER), numbers.chunk(2, -1), ranges.chunk(2, -1)
        return list(zip(*parts, strict=True))


Cache = DenseCache | PagedCache


class HandOff(NamedTuple):
    """A row of a KV cache that holds all of `tokens`, kept for the NAR stage."""

    tokens: list[int]
    cache: Cache
    row: int
