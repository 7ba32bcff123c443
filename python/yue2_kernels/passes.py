"""One token of each row through all the layers, for either format."""

import torch
from torch import Tensor

from yue2_kernels.caches import Cache, DenseCache, PagedCache
from yue2_kernels.loading import decode_kernel, kernel
from yue2_kernels.profiles import groups
from yue2_kernels.projections import one_launch
from yue2_kernels.state import Module, state_of
from yue2_kernels.tiles import is_tiled


def new_cache(model: Module, rows: int, capacity: int) -> Cache:
    shape = len(model.model.layers), rows, capacity, model.model.norm.weight.device
    if is_tiled(model):
        return PagedCache(*shape, int8="int8_kv" in state_of(model).flags)
    return DenseCache(*shape)


def _angles(model: Module, capacity: int) -> Tensor:
    everywhere = torch.arange(capacity, device=model.model.norm.weight.device)[None]
    return torch.cat(model.model.rotary_emb(everywhere)).float()


class KernelPerStep:
    """W4A4: five kernels a layer. Each residual is added by the next projection."""

    def __init__(self, model: Module, cache: DenseCache, some_idle: bool) -> None:
        self._backbone, self._cache, self._some_idle = model.model, cache, some_idle
        self._angles = _angles(model, cache.capacity)
        self._scratch = decode_kernel().attention_scratch(cache.keys[0])

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        attend, norm = decode_kernel().attend, self._backbone.norm
        known = positions.clamp(min=0) if self._some_idle else positions
        angles = self._angles.index_select(1, known).unbind()
        residual = None
        for layer, keys, values in zip(
            self._backbone.layers, self._cache.keys, self._cache.values, strict=True
        ):
            qkv, output, gate_up, down = groups(layer)
            attention = layer.self_attn
            gammas = (attention.q_norm.weight.detach(), attention.k_norm.weight.detach())
            cache, eps = (positions, keys, values), attention.q_norm.eps
            projected, x = one_launch(x, residual, layer.input_layernorm, qkv)
            attended = attend(
                projected, *gammas, *angles, *cache, attention.num_heads, eps, self._scratch
            )
            residual, _ = one_launch(attended, None, None, output)
            gated, x = one_launch(x, residual, layer.post_attention_layernorm, gate_up, swiglu=True)
            residual, _ = one_launch(gated, None, None, down)
        return kernel().rmsnorm(x, norm.weight.detach(), norm.eps, residual)

    def stalled(self) -> bool:
        return False


def layer_gammas(layer: Module) -> Tensor:
    attention = layer.self_attn
    norms = (
        layer.input_layernorm,
        layer.post_attention_layernorm,
        attention.q_norm,
        attention.k_norm,
    )
    return torch.cat([norm.weight.detach() for norm in norms])


class PersistentKernel:
    """W4A8: one kernel for all the layers."""

    def __init__(self, model: Module, cache: PagedCache) -> None:
        self._norm = model.model.norm
        gammas = torch.stack([layer_gammas(layer) for layer in model.model.layers])
        self._operands = _angles(model, cache.capacity), model.w4a8.tiles.detach(), gammas
        self._pages, self._scratch = cache.pages, decode_kernel().token_scratch(gammas.device)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        eps = self._norm.eps
        x = decode_kernel().decode_token(
            x.contiguous(), positions, *self._operands, self._pages, eps, self._scratch
        )
        return kernel().rmsnorm(x, self._norm.weight.detach(), eps)

    def stalled(self) -> bool:
        return bool(self._scratch[0])


def new_pass(model: Module, cache: Cache, some_idle: bool) -> KernelPerStep | PersistentKernel:
    """A call takes embeddings [rows, 1, 2048] and positions, and gives the head's input.

    With `some_idle`, a position may be negative: that row then reads and stores nothing.
    """
    if isinstance(cache, PagedCache):
        return PersistentKernel(model, cache)
    return KernelPerStep(model, cache, some_idle)
