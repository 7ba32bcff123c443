"""OrbitQuant's format, with 4-bit weights and 4-bit activations, as the kernels' arguments."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn

from yue2_kernels.reference import BLOCK

if TYPE_CHECKING:
    from orbitquant.config import OrbitQuantConfig
    from orbitquant.layers import OrbitQuantLinear

QuantConfig: TypeAlias = "OrbitQuantConfig | Mapping[str, object] | None"


class Constants(NamedTuple):
    """What all layers of one width and configuration share."""

    rotation: tuple[Tensor, Tensor, Tensor]  # The kernels' perm, signs and boundaries.
    codes: tuple[Tensor, Tensor, float, float]  # The kernels' ac, wc, asc and wsc.
    sources: tuple[object, ...]  # Keeps alive the objects whose ids are the cache's key.


# One copy of these few kilobytes serves every layer, and so stays in the GPU's L2 cache.
_CONSTANTS: dict[tuple[object, ...], Constants] = {}


def is_w4a4(module: nn.Module) -> bool:
    """Say whether this is an OrbitQuant layer that the kernels can multiply by."""
    layer = cast("OrbitQuantLinear", module)
    return (
        getattr(layer, "packed_weight_indices", None) is not None
        and layer.weight_bits == layer.activation_bits == 4
        and layer.bias is None
        and layer.in_features in (BLOCK, 3 * BLOCK)
        and (layer.rotation.block_size, layer.row_norms.dtype) == (BLOCK, torch.bfloat16)
    )


def quantizer_key(module: nn.Module) -> tuple[object, ...]:
    """Return a value that is equal for layers that quantize their input alike."""
    layer = cast("OrbitQuantLinear", module)
    codebooks = (layer.activation_codebook, layer.weight_codebook)
    return layer.rotation, layer.activation_eps, *(tuple(b.centroids.tolist()) for b in codebooks)


def constants(layer: "OrbitQuantLinear") -> Constants:
    """Return the layer's constants, on the device of its weights."""
    device = layer.row_norms.device
    sources = (layer.rotation, layer.activation_codebook, layer.weight_codebook)
    key = (*map(id, sources), device)
    if key not in _CONSTANTS:
        with torch.inference_mode(False):
            ac, asc, wc, wsc = layer._int8_surrogate_constants(device)
            given: Any = layer.rotation  # Its class does not declare its tensors.
            rotation = (
                given.permutation.to(device, torch.int32),
                given.signs.to(device, torch.int8),
                layer.activation_codebook.boundaries.to(device, torch.float32),
            )
        _CONSTANTS[key] = Constants(rotation, (ac, wc, asc, wsc), sources)
    return _CONSTANTS[key]


def decode(packed: Tensor, codes: Tensor) -> Tensor:
    """Return the two INT8 codes of each byte, by one lookup in a table of all 256 pairs."""
    pairs = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], -1).view(torch.int16)
    return pairs.flatten()[packed.int()].view(torch.int8)


@torch.inference_mode(False)
def quantize(weight: Tensor, config: QuantConfig, name: str) -> "OrbitQuantLinear":
    """Make an OrbitQuant layer on the weight's device. A `config` of None takes the defaults."""
    from orbitquant.config import OrbitQuantConfig  # noqa: PLC0415 - optional
    from orbitquant.layers import OrbitQuantLinear  # noqa: PLC0415

    if config is None or isinstance(config, Mapping):
        config = OrbitQuantConfig.from_dict(dict(config or {}))
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return OrbitQuantLinear.from_linear(layer, config=config, module_name=name).eval()
