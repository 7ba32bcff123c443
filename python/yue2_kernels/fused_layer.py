"""A layer on many positions at once, with grouped projections and fused norms."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from yue2_kernels.linear import grouped_projections
from yue2_kernels.loading import kernel
from yue2_kernels.nar_weights import project
from yue2_kernels.state import Module


class Places(NamedTuple):
    """RoPE's angles for some positions, as `qkv_decode` takes them when each is a row."""

    cos: Tensor
    sin: Tensor
    zeros: Tensor

    @classmethod
    def at(cls, model: Module, positions: Tensor) -> "Places":
        cos, sin = model.model.rotary_emb(positions[:, None])
        return cls(cos, sin, positions * 0)


class FusedLayer:
    """The autoregressive or the NAR half of one of YuE2's layers."""

    def __init__(self, attention: Module, mlp: Module, *norms: Module) -> None:
        self._attention, self._norms = attention, norms
        self.groups = grouped_projections(attention, mlp)

    def __call__(self, x: Tensor, places: Places, cache: Tensor, causal: bool) -> None:
        """Change x in place. Its keys and values go to the end of `cache`, [2, length, 8, 128]."""
        _, output, gate_up, down = self.groups
        project(self._attend(x, places, cache, causal), output, onto=x)
        project(project(x, gate_up, norm=self._norms[1]), down, swiglu=True, onto=x)

    def _attend(self, x: Tensor, places: Places, cache: Tensor, causal: bool) -> Tensor:
        attention = self._attention
        # To the decode kernel each position is a row, whose cache is its one place in ours.
        q = kernel().qkv_decode(
            project(x, self.groups[0], norm=self._norms[0])[:, None],
            attention.q_norm.weight.detach(),
            attention.k_norm.weight.detach(),
            *places,
            *cache[:, -len(x) :, None],
            attention.num_heads,
            attention.q_norm.eps,
        )
        q, keys, values = (heads[None].transpose(1, 2) for heads in (q[:, 0], *cache))
        out = F.scaled_dot_product_attention(q, keys, values, is_causal=causal, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1).contiguous()
