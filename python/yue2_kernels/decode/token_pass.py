"""Takes one token of each row through all autoregressive layers."""

from typing import cast

import torch
from torch import Tensor

from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.kv_cache import Cache, DenseCache, PagedCache
from yue2_kernels.formats.tiles import TileStore, tile_store
from yue2_kernels.interfaces import Model
from yue2_kernels.kernels.loading import decode_kernel, kernel
from yue2_kernels.layerwise.projections import one_launch
from yue2_kernels.layerwise.state import state_of


def new_cache(model: Model, rows: int, capacity: int) -> Cache:
    """Allocate the kind of KV cache that the model's layers need."""
    shape = len(model.model.layers), rows, capacity, model.model.norm.weight.device
    if tile_store(model):
        return PagedCache(*shape, int8="int8_kv" in state_of(model).flags)
    return DenseCache(*shape)


def _angles(model: Model, capacity: int) -> Tensor:
    """Return RoPE's cosines and sines for every position, as [2, capacity, 64]."""
    everywhere = torch.arange(capacity, device=model.model.norm.weight.device)[None]
    return torch.cat(model.model.rotary_emb(everywhere)).float()


class W4A4Pass:
    """Launches five kernels for each layer. Each residual is added by the next projection."""

    def __init__(self, model: Model, cache: DenseCache, some_idle: bool) -> None:
        self._backbone, self._cache, self._some_idle = model.model, cache, some_idle
        self._angles = _angles(model, cache.capacity)
        self._scratch = decode_kernel().attention_scratch(cache.keys[0])

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        known = positions.clamp(min=0) if self._some_idle else positions
        angles = self._angles.index_select(1, known).unbind()
        residual, norm = None, self._backbone.norm
        for index, half in enumerate(map(HalfLayer.ar, self._backbone.layers)):
            groups, attention = half.groups(), half.attention
            gammas = (attention.q_norm.weight.detach(), attention.k_norm.weight.detach())
            cache = (positions, self._cache.keys[index], self._cache.values[index])
            rest = (*gammas, *angles, *cache, attention.num_heads, attention.q_norm.eps)
            projected, x = one_launch(x, residual, half.attention_norm, groups.qkv)
            attended = decode_kernel().attend(projected, *rest, self._scratch)
            residual, _ = one_launch(attended, None, None, groups.output)
            gated, x = one_launch(x, residual, half.mlp_norm, groups.gate_up, swiglu=True)
            residual, _ = one_launch(gated, None, None, groups.down)
        return kernel().rmsnorm(x, norm.weight.detach(), norm.eps, residual)

    def stalled(self) -> bool:
        """Return False: these kernels never wait for each other's blocks."""
        return False


def norm_weights(model: Model) -> Tensor:
    """Return the weights of each layer's four norms, as the token kernel takes them."""
    layers = (HalfLayer.ar(layer).norms() for layer in model.model.layers)
    return torch.stack([torch.cat([norm.weight.detach() for norm in norms]) for norms in layers])


class TiledPass:
    """Launches the token kernel, which runs all layers."""

    def __init__(self, model: Model, tiles: Tensor, cache: PagedCache) -> None:
        self._norm = model.model.norm
        self._operands = _angles(model, cache.capacity), tiles, norm_weights(model), cache.pages
        self._scratch = decode_kernel().token_scratch(tiles.device)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        operands = (*self._operands, self._norm.eps, self._scratch)
        x = decode_kernel().decode_token(x.contiguous(), positions, *operands)
        return kernel().rmsnorm(x, self._norm.weight.detach(), self._norm.eps)

    def stalled(self) -> bool:
        """Say whether a block of the kernel gave up waiting for the others."""
        return bool(self._scratch[0])


def new_pass(model: Model, cache: Cache, some_idle: bool) -> W4A4Pass | TiledPass:
    """Make a callable from embeddings [rows, 1, 2048] and positions to the head's input.

    With `some_idle`, a position may be negative. That row then reads and stores nothing.
    """
    if isinstance(cache, DenseCache):
        return W4A4Pass(model, cache, some_idle)
    return TiledPass(model, cast(TileStore, tile_store(model)).tiles.detach(), cache)
