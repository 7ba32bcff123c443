"""Evaluates the NAR layers for YuE2's own flow-matching solver."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.kv_cache import HEAD_DIM, HEADS, HandOff
from yue2_kernels.interfaces import Model
from yue2_kernels.kernels.loading import kernel
from yue2_kernels.layerwise.fused_layer import Angles, FusedLayer

# From the fastest on an H100, where cuDNN takes 0.58 of FlashAttention 2's time.
_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


class Chunk(Protocol):
    """A part of a song that fits the context: its conditioning tokens and its starting noise."""

    ar_tokens: list[int]
    noise: Tensor


class VelocityField:
    """Has what `CachedNAR.solve` uses of its object: a chunk, a device, a dtype and `velocity`.

    Attention needs a layer's conditioning and its new keys in one run of memory. With `lazy`
    there is one such run, which each layer fills from the decoder's cache in turn.
    """

    dtype = torch.bfloat16

    def __init__(
        self, model: Model, chunk: Chunk, conditioning: HandOff, lazy: bool, capture: bool
    ) -> None:
        self.model, self.chunk, self.device = model, chunk, model.model.norm.weight.device
        self._known, length = len(chunk.ar_tokens), len(chunk.noise) + 2
        self._lazy_source = conditioning if lazy else None
        blank = model.model.norm.weight.detach().new_empty
        shape = (2, self._known + length, HEADS, HEAD_DIM)
        layers = len(model.model.layers)
        self._caches = [blank(shape)] * layers if lazy else [blank(shape) for _ in range(layers)]
        for layer in () if lazy else range(layers):
            self._condition(layer, conditioning)

        frames = torch.arange(length, device=self.device)
        self._angles = Angles.at(model, self._known + frames)
        self._embeds = model.latent_pos_embed(frames.clamp(max=model.config.max_latent_frames - 1))
        self._state, self._time = blank(length, chunk.noise.shape[1]).zero_(), blank(1)
        self._capture, self._out = capture, blank(0)
        self._graph: torch.cuda.CUDAGraph | None = None

    def velocity(self, state: Tensor, raw_t: float) -> Tensor:
        self._state[1:-1] = state
        self._time.fill_(self.model._shift_t_value(raw_t, "cpu", self.dtype).item())
        if self._graph:
            self._graph.replay()
            return self._out.clone()
        first = self._evaluate()
        if self._capture:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(self.device), torch.cuda.graph(self._graph):
                self._out = self._evaluate()
        return first

    def _condition(self, layer: int, source: HandOff) -> None:
        source.cache.read(layer, source.row, *self._caches[layer][:, : self._known])

    def _evaluate(self) -> Tensor:
        model = self.model
        x = model.vae2llm(self._state).add_(model.time_embedder(self._time)).add_(self._embeds)
        with sdpa_kernel(_ATTENTION, set_priority=True):
            for index, layer in enumerate(model.model.layers):
                if self._lazy_source:
                    self._condition(index, self._lazy_source)
                FusedLayer(HalfLayer.nar(layer))(x, self._angles, self._caches[index], causal=False)
        norm = model.model.norm
        return model.llm2vae(kernel().rmsnorm(x, norm.weight.detach(), norm.eps))[1:-1]
