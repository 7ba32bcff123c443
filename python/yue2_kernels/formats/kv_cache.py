"""The decoders' KV caches. Each writes and reads BF16 keys and values as [positions, 8, 128]."""

from typing import NamedTuple

import torch
from torch import Tensor

from yue2_kernels.kernels.loading import decode_kernel

HEADS, HEAD_DIM = 8, 128
_PAGE, _CAPACITY_STEP = 16, 64


def empty_keys_and_values(positions: int, device: torch.device) -> Tensor:
    """Allocate BF16 [2, positions, 8, 128]."""
    return torch.empty(2, positions, HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)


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
        self.capacity = capacity + -capacity % _CAPACITY_STEP
        page_bytes = 2 * _PAGE * (HEAD_DIM + 4 if int8 else 2 * HEAD_DIM)
        shape = (rows, layers, HEADS, self.capacity // _PAGE, page_bytes)
        self.pages = torch.zeros(shape, dtype=torch.uint8, device=device)

    def write(self, layer: int, row: int, keys: Tensor, values: Tensor) -> None:
        decode_kernel().copy_pages(self.pages[row, layer], keys, values, write=True)

    def read(self, layer: int, row: int, keys: Tensor, values: Tensor) -> None:
        decode_kernel().copy_pages(self.pages[row, layer], keys, values, write=False)


Cache = DenseCache | PagedCache


class HandOff(NamedTuple):
    """A row of a KV cache that holds all of `tokens`, kept for the NAR stage."""

    tokens: list[int]
    cache: Cache
    row: int
