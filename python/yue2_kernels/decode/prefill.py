"""Runs the prompts through the autoregressive layers, and stores their keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.kv_cache import Cache, empty_keys_and_values
from yue2_kernels.formats.tiles import tile_store
from yue2_kernels.interfaces import Model
from yue2_kernels.layerwise.fused_layer import Angles, FusedLayer, attend


class _CacheWriter:
    """Lets the model's own forward pass write one row of a cache."""

    def __init__(self, cache: Cache, row: int) -> None:
        self._cache, self._row = cache, row

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(
        self, key: Tensor, value: Tensor, layer_idx: int, cache_kwargs: object = None
    ) -> tuple[Tensor, Tensor]:
        self._cache.write(layer_idx, self._row, key[0].transpose(0, 1), value[0].transpose(0, 1))
        return key, value


def prefill(model: Model, prefixes: Sequence[Sequence[int]], cache: Cache) -> Tensor:
    """Store each prefix in its row of the cache, and return the logits after each."""
    rows = [torch.tensor(prefix, device=model.model.norm.weight.device) for prefix in prefixes]
    if tile_store(model):
        return _prefill_tiled(model, rows, cache)
    outputs = (
        model(row[None], past_key_values=_CacheWriter(cache, i), use_cache=True, logits_to_keep=1)
        for i, row in enumerate(rows)
    )
    return torch.cat([output.logits[:, -1] for output in outputs])


# cuDNN would take longer to plan for each new length than it saves.
@sdpa_kernel(SDPBackend.FLASH_ATTENTION)
def _prefill_tiled(model: Model, rows: Sequence[Tensor], cache: Cache) -> Tensor:
    """Dequantize each layer once. Rows go through it apart, so that none changes another's bits."""
    backbone = model.model
    states = [backbone.embed_tokens(row) for row in rows]
    angles = [Angles.at(model, torch.arange(len(row), device=row.device)) for row in rows]
    for index, layer in enumerate(backbone.layers):
        fused = FusedLayer(HalfLayer.ar(layer))
        for row, x in enumerate(states):
            new = empty_keys_and_values(len(x), x.device)
            fused.finish(x, attend(fused.project_qkv(x, angles[row], new), new, causal=True))
            cache.write(index, row, *new)
    return torch.cat([model.lm_head(backbone.norm(x[-1:])) for x in states])
