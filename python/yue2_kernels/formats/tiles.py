"""Stores a model's autoregressive layers as the tiles that the token kernel streams.

A tile holds 16 rows by 2048 columns, in BF16, INT8 or 4 bits. docs/yue2-kernels.md has its layout.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels.formats import rotated
from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.interfaces import Model

_ROWS, _COLUMNS, _LAYER_TILES = 16, 2048, 1536
_PIECE_CODE_BYTES, _PIECE_SCALE_BYTES = 16384, 512


class TileFormat(NamedTuple):
    """How a tile is cut into the pieces that fill the kernel's buffers."""

    # The 32-bit words of a row's group, as five digits. The fourth and the second give the piece.
    digits: tuple[int, int, int, int, int]
    piece_bytes: int

    @property
    def tile_bytes(self) -> int:
        return self.digits[1] * self.digits[3] * self.piece_bytes

    def pair(self, tiles: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the tiles' codes and of a matrix, whose elements correspond."""
        across = len(tiles) * _ROWS // len(matrix)
        words = matrix.view(torch.int32).view(-1, _ROWS, across, 16, *self.digits)
        ordered = words.permute(0, 2, 7, 5, 3, 1, 4, 6, 8)
        codes = tiles.view(-1, self.piece_bytes)[:, :_PIECE_CODE_BYTES]
        return codes.view(torch.int32).view(ordered.shape), ordered

    def scales(self, tiles: Tensor, rows: int) -> Tensor:
        """Return a view of the scales, as [pieces, rows / 16, 2, 8, tiles across, 16]."""
        stored = tiles.view(len(tiles), -1, self.piece_bytes)[..., _PIECE_CODE_BYTES:]
        split = stored.view(torch.bfloat16).unflatten(0, (rows // _ROWS, -1))
        return split.unflatten(-1, (16, 8, 2)).permute(2, 0, 5, 4, 1, 3)


TILE_FORMATS = {
    "bf16": TileFormat((4, 2, 4, 2, 1), _PIECE_CODE_BYTES),
    "int8": TileFormat((4, 2, 1, 1, 4), _PIECE_CODE_BYTES + _PIECE_SCALE_BYTES),
    "w4a8": TileFormat((4, 1, 1, 1, 4), _PIECE_CODE_BYTES + _PIECE_SCALE_BYTES),
}


def pack(name: str, weight: Tensor, moments: Tensor | None = None) -> Tensor:
    """Convert a BF16 matrix to tiles, row of tiles after row. 4-bit rounding uses `moments`."""
    layout, count = TILE_FORMATS[name], weight.numel() // (_ROWS * _COLUMNS)
    tiles = weight.new_empty((count, layout.tile_bytes), dtype=torch.uint8)
    values = weight
    if name != "bf16":
        is_int8 = name == "int8"
        values, scales = (
            rotated.quantize_int8(weight) if is_int8 else rotated.quantize_int4(weight, moments)
        )
        target = layout.scales(tiles, len(weight))
        target.copy_(scales.view(target.shape[1:]))
        if not is_int8:
            high, low = values.view(torch.uint8).unflatten(-1, (-1, 2, 4)).unbind(-2)
            values = high & 0xF0 | low >> 4
    Tensor.copy_(*layout.pair(tiles, values))
    return tiles


def unpack(name: str, tiles: Tensor, rows: int) -> Tensor:
    """Return the BF16 matrix of so many rows that the tiles stand for."""
    layout = TILE_FORMATS[name]
    row_bytes = tiles.numel() // layout.piece_bytes * _PIECE_CODE_BYTES // rows
    values = tiles.new_empty((rows, row_bytes))
    stored, target = layout.pair(tiles, values)
    target.copy_(stored)
    if name == "bf16":
        return values.view(torch.bfloat16)
    if name == "w4a8":
        words = values.view(torch.int32)
        values = torch.stack([words, words << 4], -1) & ~0x0F0F0F0F | 0x08080808
    levels = values.view(torch.int8).view(rows, -1, rotated.GROUP)
    return rotated.Quantized(levels, layout.scales(tiles, rows)[0].reshape(rows, -1)).dequantized()


class TileStore(nn.Module):
    """Every layer's tiles in one tensor. It is the model's child of the format's name."""

    tiles: Tensor

    def __init__(self, name: str, tiles: Tensor) -> None:
        super().__init__()
        self.format = name
        self.register_buffer("tiles", tiles)


class TiledLinear(nn.Module):
    """A projection whose weight lies in a TileStore, for prefill and the model's own forward."""

    store: TileStore

    def __init__(self, shape: torch.Size, store: TileStore, layer: int, first_tile: int) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        vars(self)["store"] = store  # Not as a child, or it would be saved for each projection.
        self._layer, self._first_tile = layer, first_tile

    def dequantized(self, rows: int | None = None) -> Tensor:
        """Return the BF16 weight. More `rows` reach into the projections that follow it."""
        rows = rows or self.out_features
        count = rows * self.in_features // (_ROWS * _COLUMNS)
        tiles = self.store.tiles[self._layer].narrow(0, self._first_tile, count)
        return unpack(self.store.format, tiles, rows)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.dequantized())


def tile_store(model: Model) -> TileStore | None:
    """Return the model's tiles, if its layers were converted to them."""
    return next((child for child in model.children() if isinstance(child, TileStore)), None)


@torch.inference_mode(False)
@torch.no_grad()
def install_tiles(
    model: Model,
    name: str,
    device: torch.device | None = None,
    on_layer: Callable[[], object] | None = None,
    moments: Iterable[Sequence[Tensor | None]] | None = None,
) -> None:
    """Convert the layers on `device`, where the tiles stay. The model changes only at the end.

    `moments` yields those of the inputs of each layer's four groups of projections.
    """
    layers, device = model.model.layers, device or model.model.norm.weight.device
    shape = (len(layers), _LAYER_TILES, TILE_FORMATS[name].tile_bytes)
    store = TileStore(name, torch.empty(shape, dtype=torch.uint8, device=device))
    replacements: dict[nn.Module, TiledLinear] = {}
    per_layer = zip(layers, moments or itertools.repeat([None] * 4), strict=False)
    for index, (layer, layer_moments) in enumerate(per_layer):
        at = 0
        for group, group_moments in zip(HalfLayer.ar(layer).groups(), layer_moments, strict=True):
            first, weights = at, [linear.get_parameter("weight") for linear in group.layers]
            for linear, weight in zip(group.layers, weights, strict=True):
                replacements[linear] = TiledLinear(weight.shape, store, index, at).eval()
                at += weight.numel() // (_ROWS * _COLUMNS)
            if not store.tiles.is_meta:
                matrix = torch.cat([weight.to(device) for weight in weights])
                store.tiles[index, first:at] = pack(name, matrix, group_moments)
        if on_layer:
            on_layer()
    model.add_module(name, store.eval())
    for layer in layers:
        for parent, child in HalfLayer.ar(layer).projections():
            setattr(parent, child, replacements[getattr(parent, child)])
