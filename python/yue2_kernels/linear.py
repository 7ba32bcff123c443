"""Linears that share an input, as one weight and as the operands of the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels import reference
from yue2_kernels.loading import fused_kernel
from yue2_kernels.state import Module, State, state_of

_WIDTHS = (reference.BLOCK, 3 * reference.BLOCK)
# Bounds the INT32 and FP32 temporaries of a long prefill to about 100 MB each.
_PREFILL_ROWS = 2048


class Constants(NamedTuple):
    rotation: tuple[Tensor, Tensor, Tensor]  # perm, signs, boundaries
    codes: tuple[Tensor, Tensor, float, float]  # ac, wc, asc, wsc
    sources: tuple[object, ...]  # Keeps alive the objects whose ids are the key.


# Layers of one width and configuration share these few kilobytes, which then stay in L2.
_CONSTANTS: dict[tuple[object, ...], Constants] = {}


def _constants_key(layer: Module) -> tuple[object, ...]:
    codebooks = (layer.activation_codebook, layer.weight_codebook)
    centroids = (tuple(book.centroids.tolist()) for book in codebooks)
    return layer.rotation, layer.activation_eps, *centroids


def is_w4a4(layer: Module) -> bool:
    """Whether the kernels can multiply by this OrbitQuant layer."""
    return (
        getattr(layer, "packed_weight_indices", None) is not None
        and (layer.weight_bits, layer.activation_bits) == (4, 4)
        and layer.in_features in _WIDTHS
        and layer.rotation.block_size == reference.BLOCK
        and layer.row_norms.dtype == torch.bfloat16
        and layer.bias is None
    )


def projections_of(attention: Module, mlp: Module) -> list[tuple[Module, str]]:
    """A layer's seven projections, as their parents and names."""
    parts = (attention, ("q", "k", "v", "o")), (mlp, ("gate", "up", "down"))
    return [(parent, f"{name}_proj") for parent, names in parts for name in names]


def grouped_projections(attention: Module, mlp: Module) -> list[list[Module]]:
    """Those that share an input: qkv, o, gate_up and down."""
    q, k, v, o, gate, up, down = (getattr(*place) for place in projections_of(attention, mlp))
    return [[q, k, v], [o], [gate, up], [down]]


def int_mm(activations: Tensor, weights: Tensor) -> Tensor:
    """INT8 rows times INT8 rows. On CUDA, torch needs the first padded to 32."""
    rows = len(activations)
    return torch._int_mm(F.pad(activations, (0, 0, 0, -rows % 32)), weights.t())[:rows]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """The parameters as one tensor, at no cost in memory: they become views of it.

    Moving the model separates them again, so this is checked on each use and nothing is kept.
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


class Linear:
    """One layer, or several whose outputs are concatenated. It owns no tensor."""

    def __init__(self, *layers: Module) -> None:
        self.layers = layers
        self.in_features: int = layers[0].in_features
        self.out_features: int = sum(layer.out_features for layer in layers)
        self.is_w4a4 = all(map(is_w4a4, layers)) and (
            len(layers) == 1 or len(set(map(_constants_key, layers))) == 1
        )
        self._dense = all(isinstance(x, nn.Linear) and x.bias is None for x in layers)

    @classmethod
    def of(cls, linear: Module) -> "Linear":
        return linear if isinstance(linear, cls) else cls(linear)

    @property
    def state(self) -> State:
        return state_of(self.layers[0])

    @property
    def act_eps(self) -> float:
        return float(self.layers[0].activation_eps)

    @property
    def rotation(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._constants().rotation

    @property
    def weight(self) -> tuple[Tensor, Tensor, Tensor, Tensor, float, float]:
        """The kernels' arguments from `packed_w` to `wsc`."""
        codes = self._constants().codes
        packed = joined([layer.packed_weight_indices for layer in self.layers])
        return packed, joined([layer.row_norms for layer in self.layers]), *codes

    def __call__(self, x: Tensor) -> Tensor:
        """The layers' own result, without our kernels."""
        if self._dense and not torch.is_grad_enabled():
            return F.linear(x, joined([layer.weight for layer in self.layers]))
        return torch.cat([layer(x) for layer in self.layers], -1)

    def multiply_many(self, x: Tensor) -> Tensor:
        """The decode kernels' arithmetic for any number of rows, through torch's INT8 GEMM."""
        packed_w, row_norms, ac, wc, asc, wsc = self.weight
        weights = _decode(packed_w, wc).view(self.out_features, -1)
        scale = (torch.tensor(asc) * torch.tensor(wsc)).item()
        rows = x.reshape(-1, self.in_features).contiguous()
        out = rows.new_empty(len(rows), self.out_features)
        for part, result in zip(rows.split(_PREFILL_ROWS), out.split(_PREFILL_ROWS), strict=True):
            packed, norms = fused_kernel().wq_plain(
                part, *self.rotation, self.act_eps, reference.INV_SQRT_BLOCK, 0
            )
            sums = int_mm(_decode(packed, ac), weights)
            torch.mul(sums, norms[:, None] * row_norms.float() * scale, out=result)
        return out.view(*x.shape[:-1], -1)

    def _constants(self) -> Constants:
        layer = self.layers[0]
        if not self.is_w4a4:
            raise ValueError(
                "the kernels need OrbitQuant W4A4 layers of one configuration, without a bias, "
                f"with 2048 or 6144 inputs and blocks of 2048, not {layer}"
            )
        device = layer.packed_weight_indices.device
        sources = (layer.rotation, layer.activation_codebook, layer.weight_codebook)
        key = (*map(id, sources), device)
        if key not in _CONSTANTS:
            with torch.inference_mode(False):
                ac, asc, wc, wsc = layer._int8_surrogate_constants(device)
                rotation = (
                    layer.rotation.permutation.to(device, torch.int32),
                    layer.rotation.signs.to(device, torch.int8),
                    layer.activation_codebook.boundaries.to(device, torch.float32),
                )
            _CONSTANTS[key] = Constants(rotation, (ac, wc, asc, wsc), sources)
        return _CONSTANTS[key]


def _decode(packed: Tensor, codes: Tensor) -> Tensor:
    """Each byte's two codes, by one lookup in a table of all 256 pairs."""
    pairs = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], -1).view(torch.int16)
    return pairs.flatten()[packed.int()].view(torch.int8)
