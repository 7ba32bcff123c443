"""Stores a model's autoregressive layers as the W4A8 tiles that the token kernel streams."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels.formats import w4a8
from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.interfaces import Model

_LAYER_TILES = 1536


class TileStore(nn.Module):
    """Every layer's tiles, in the one tensor that the persistent kernel streams."""

    tiles: Tensor

    def __init__(self, tiles: Tensor) -> None:
        super().__init__()
        self.register_buffer("tiles", tiles)


class TiledLinear(nn.Module):
    """A projection in BF16, for prefill and for the model's own forward pass."""

    store: TileStore

    def __init__(self, dense: nn.Linear, store: TileStore, layer: int, span: slice) -> None:
        super().__init__()
        self.in_features, self.out_features = dense.in_features, dense.out_features
        self.__dict__["store"] = store  # Not as a child, or it would be saved for each projection.
        self._index = layer, span

    def dequantized(self) -> Tensor:
        return w4a8.dequantize(*w4a8.unpack(self.store.tiles[self._index], self.in_features))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.dequantized())


def is_tiled(model: Model) -> bool:
    return hasattr(model, "w4a8")


@torch.inference_mode(False)
@torch.no_grad()
def install_tiles(
    model: Model, device: torch.device | None = None, on_layer: Callable[[], object] | None = None
) -> None:
    """Convert the layers, with one matrix at a time on `device`. The model changes at the end."""
    layers = model.model.layers
    shape = (len(layers), _LAYER_TILES, w4a8.TILE_BYTES)
    store = TileStore(layers[0].input_layernorm.weight.new_empty(shape, dtype=torch.uint8))
    replacements = []
    for index, layer in enumerate(layers):
        at = 0
        for parent, name in HalfLayer.ar(layer).projections():
            dense = getattr(parent, name)
            count = dense.weight.numel() // (w4a8.TILE_ROWS * w4a8.TILE_COLUMNS)
            span = slice(at, at := at + count)
            if not dense.weight.is_meta:
                store.tiles[index, span] = w4a8.pack(*w4a8.quantize(dense.weight.to(device)))
            replacements.append((parent, name, TiledLinear(dense, store, index, span).eval()))
        if on_layer:
            on_layer()
    model.w4a8 = store.eval()
    for parent, name, tiled in replacements:
        setattr(parent, name, tiled)
