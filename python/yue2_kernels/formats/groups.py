"""Treats the projections that share an input, such as q, k and v, as one matrix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels.formats import w4a4
from yue2_kernels.interfaces import Attention, Layer, Mlp, Norm
from yue2_kernels.kernels.loading import fused_kernel
from yue2_kernels.reference import INV_SQRT_BLOCK

if TYPE_CHECKING:
    from orbitquant.layers import OrbitQuantLinear

# Bounds the INT32 and FP32 temporaries of a long prefill to about 100 MB each.
_PREFILL_ROWS = 2048


def int_mm(activations: Tensor, weights: Tensor) -> Tensor:
    """Multiply INT8 rows by INT8 rows. On CUDA, torch needs the first padded to 32 rows."""
    rows = len(activations)
    return torch._int_mm(F.pad(activations, (0, 0, 0, -rows % 32)), weights.t())[:rows]


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """Return parameters as one tensor. That costs no memory, as they become views of it.

    Moving the model separates them again, so this is checked on each use and nothing is cached.
    """
    first = tensors[0]
    if len(tensors) == 1:
        return first
    storage, offset = first.untyped_storage().data_ptr(), first.storage_offset()
    for tensor in tensors:
        if (tensor.untyped_storage().data_ptr(), tensor.storage_offset()) != (storage, offset):
            with torch.inference_mode(False), torch.no_grad():
                parts = torch.cat([t.data for t in tensors]).split([len(t) for t in tensors])
                for parameter, part in zip(tensors, parts, strict=True):
                    parameter.data = part
            break
        offset += tensor.numel()
    return first.detach().as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


class LinearGroup:
    """One linear layer, or several whose outputs are concatenated. It owns no tensor."""

    def __init__(self, *layers: nn.Module) -> None:
        self.layers = layers
        self.is_bf16 = all(isinstance(x, nn.Linear) and x.bias is None for x in layers)
        self.is_w4a4 = all(map(w4a4.is_w4a4, layers)) and (
            len(layers) == 1 or len({w4a4.quantizer_key(x) for x in layers}) == 1
        )

    @classmethod
    def of(cls, linear: "nn.Module | LinearGroup") -> "LinearGroup":
        """Wrap a single layer, and return a group as it is."""
        return linear if isinstance(linear, LinearGroup) else cls(linear)

    def tensor(self, name: str) -> Tensor:
        """Return the layers' tensors of this name as one."""
        return concatenated([getattr(layer, name) for layer in self.layers])

    def __call__(self, x: Tensor) -> Tensor:
        """Compute the layers' own result, without our kernels."""
        if self.is_bf16 and not torch.is_grad_enabled():
            return F.linear(x, self.tensor("weight"))
        return torch.cat([layer(x) for layer in self.layers], -1)

    @property
    def first_w4a4(self) -> "OrbitQuantLinear":
        """The first layer, which has the quantizer of all."""
        if not self.is_w4a4:
            raise ValueError(
                "the kernels need OrbitQuant W4A4 layers of one configuration, without a bias, "
                f"with 2048 or 6144 inputs and blocks of 2048, not {self.layers[0]}"
            )
        return cast("OrbitQuantLinear", self.layers[0])

    @property
    def act_eps(self) -> float:
        return float(self.first_w4a4.activation_eps)

    @property
    def rotation(self) -> tuple[Tensor, Tensor, Tensor]:
        """The W4A4 kernels' arguments `perm`, `signs` and `boundaries`."""
        return w4a4.constants(self.first_w4a4).rotation

    @property
    def weight(self) -> tuple[Tensor, Tensor, Tensor, Tensor, float, float]:
        """The W4A4 kernels' arguments from `packed_w` to `wsc`."""
        codes = w4a4.constants(self.first_w4a4).codes
        return self.tensor("packed_weight_indices"), self.tensor("row_norms"), *codes

    def multiply_many(self, x: Tensor) -> Tensor:
        """Do the W4A4 kernels' arithmetic for any number of rows, through torch's INT8 GEMM."""
        packed_w, row_norms, ac, wc, asc, wsc = self.weight
        weights = w4a4.decode(packed_w, wc).view(len(row_norms), -1)
        scale = (torch.tensor(asc) * torch.tensor(wsc)).item()
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = rows.new_empty(len(rows), len(weights))
        quantizer = (*self.rotation, self.act_eps, INV_SQRT_BLOCK, 0)
        for part, result in zip(rows.split(_PREFILL_ROWS), out.split(_PREFILL_ROWS), strict=True):
            packed, norms = fused_kernel().wq_plain(part, *quantizer)
            sums = int_mm(w4a4.decode(packed, ac), weights)
            torch.mul(sums, norms[:, None] * row_norms.float() * scale, out=result)
        return out.view(*x.shape[:-1], -1)


class Groups(NamedTuple):
    """A layer's seven projections as four matrices."""

    qkv: LinearGroup
    output: LinearGroup
    gate_up: LinearGroup
    down: LinearGroup


class HalfLayer(NamedTuple):
    """The modules of a layer that one kind of stage uses: the token stages, or the NAR stage."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp

    @classmethod
    def ar(cls, x: Layer) -> "HalfLayer":
        """Return the autoregressive half, which generates tokens."""
        return cls(x.input_layernorm, x.self_attn, x.post_attention_layernorm, x.mlp)

    @classmethod
    def nar(cls, x: Layer) -> "HalfLayer":
        """Return the non-autoregressive half, which makes latents."""
        return cls(x.nar_input_layernorm, x.nar_self_attn, x.nar_pre_mlp_layernorm, x.nar_mlp)

    def norms(self) -> list[Norm]:
        """List the four norms, in the order in which the token kernel takes their weights."""
        return [self.attention_norm, self.mlp_norm, self.attention.q_norm, self.attention.k_norm]

    def projections(self) -> list[tuple[nn.Module, str]]:
        """List the seven projections, each as its parent and its name there."""
        parts = (self.attention, ("q", "k", "v", "o")), (self.mlp, ("gate", "up", "down"))
        return [(parent, f"{name}_proj") for parent, names in parts for name in names]

    def groups(self) -> Groups:
        """Group the projections that share an input."""
        q, k, v, o, gate, up, down = (getattr(*place) for place in self.projections())
        return Groups(*(LinearGroup(*part) for part in ([q, k, v], [o], [gate, up], [down])))
