"""Evaluates the NAR layers for YuE2's own flow-matching solver."""

from collections.abc import Set
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.kv_cache import HandOff, empty_keys_and_values
from yue2_kernels.interfaces import Model
from yue2_kernels.kernels.loading import acoustic_kernel, kernel
from yue2_kernels.layerwise.fused_layer import Angles, FusedLayer, attend

# The faster one first. On an H100, cuDNN takes 0.58 of FlashAttention 2's time.
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


class Chunk(Protocol):
    """A part of a song that fits the context: its conditioning tokens and its starting noise."""

    ar_tokens: list[int]
    noise: Tensor


class _Bf16Attention:
    """Holds a layer's keys and values in one tensor: the tokens', and then the frames'."""

    def __init__(self, tokens: int, frames: int, device: torch.device) -> None:
        self._cache, self._tokens = empty_keys_and_values(tokens + frames, device), tokens

    def condition(self, source: HandOff, layer: int) -> None:
        source.cache.read(layer, source.row, *self._cache[:, : self._tokens])

    def run(self, layer: FusedLayer, x: Tensor, angles: Angles) -> None:
        q = layer.project_qkv(x, angles, self._cache[:, self._tokens :])
        layer.finish(x, attend(q, self._cache, causal=False))


class _Fp8Attention:
    """Holds them as 8-bit tiles. The frames' tiles are packed again at each evaluation."""

    def __init__(self, tokens: int, frames: int, device: torch.device) -> None:
        self._tiles, self._parts = acoustic_kernel().empty_key_tiles([tokens, frames], device)

    def condition(self, source: HandOff, layer: int) -> None:
        known = empty_keys_and_values(len(source.tokens), self._tiles.device)
        source.cache.read(layer, source.row, *known)
        acoustic_kernel().pack_key_tiles(*known, self._parts[0])

    def run(self, layer: FusedLayer, x: Tensor, angles: Angles) -> None:
        q = layer.project_qkv(x, angles, new := empty_keys_and_values(len(x), x.device))
        acoustic_kernel().pack_key_tiles(*new, self._parts[1])
        layer.finish(x, acoustic_kernel().attend_fp8(q, self._tiles))


class VelocityField:
    """Has what `CachedNAR.solve` uses of its object: a chunk, a device, a dtype and `velocity`.

    With `lazy_handoff`, the layers share one attention buffer, and fill it from the KV cache.
    """

    dtype = torch.bfloat16

    def __init__(self, model: Model, chunk: Chunk, conditioning: HandOff, flags: Set[str]) -> None:
        self.model, self.chunk, self.device = model, chunk, model.model.norm.weight.device
        tokens, length = len(chunk.ar_tokens), len(chunk.noise) + 2
        self._layers = [FusedLayer(HalfLayer.nar(layer)) for layer in model.model.layers]
        self._lazy_source = conditioning if "lazy_handoff" in flags else None
        kind = _Fp8Attention if "fp8_attention" in flags else _Bf16Attention
        count = 1 if self._lazy_source else len(self._layers)
        self._attentions = [kind(tokens, length, self.device) for _ in range(count)]
        for index, attention in enumerate([] if self._lazy_source else self._attentions):
            attention.condition(conditioning, index)

        frames = torch.arange(length, device=self.device)
        self._angles = Angles.at(model, tokens + frames)
        self._embeds = model.latent_pos_embed(frames.clamp(max=model.config.max_latent_frames - 1))
        zeros = self._embeds.new_zeros
        self._state, self._time, self._out = zeros(length, chunk.noise.shape[1]), zeros(1), zeros(0)
        self._capture = "nar_graph" in flags
        self._graph: torch.cuda.CUDAGraph | None = None

    def velocity(self, state: Tensor, raw_t: float) -> Tensor:
        """Return the latents' rate of change at a time of the solver."""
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

    @sdpa_kernel(_BACKENDS, set_priority=True)
    def _evaluate(self) -> Tensor:
        model, norm = self.model, self.model.model.norm
        x = model.vae2llm(self._state).add_(model.time_embedder(self._time)).add_(self._embeds)
        for index, layer in enumerate(self._layers):
            attention = self._attentions[index % len(self._attentions)]
            if self._lazy_source:
                attention.condition(self._lazy_source, index)
            attention.run(layer, x, self._angles)
        return model.llm2vae(kernel().rmsnorm(x, norm.weight.detach(), norm.eps))[1:-1]
