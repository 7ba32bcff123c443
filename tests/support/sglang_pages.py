"""Checks what SGLang's SM120 attention hands to FlashInfer."""

import sys
from types import SimpleNamespace

import torch

DATA, SCALES = 576, 8


def cache(pages, slots):
    stride = -(-slots * (DATA + SCALES) // DATA) * DATA
    storage = torch.randint(0, 256, (pages, stride), dtype=torch.uint8)
    return storage.as_strided(
        (pages, slots, 1, DATA + SCALES), (stride, DATA + SCALES, DATA + SCALES, 1)
    )


def token(pool, slot):
    """A page holds all its tokens' data, and then all their scales."""
    slots = pool.shape[1]
    page, index = divmod(slot, slots)
    raw = pool[page].flatten()
    return torch.cat([raw[index * DATA :][:DATA], raw[slots * DATA + index * SCALES :][:SCALES]])


def check_both_caches(flash_mla_sm120, monkeypatch, tokens, slots, handed_slots):
    torch.manual_seed(0)
    handed = SimpleNamespace()

    def attend(_q, kv_cache, *_, extra_kv_cache, extra_indices, **__):
        handed.main, handed.extra, handed.indices = kv_cache, extra_kv_cache, extra_indices

    flashinfer = SimpleNamespace(_sparse_mla_sm120_paged_attention=attend, _DECODE_MAX_TOKENS=64)
    monkeypatch.setitem(sys.modules, "flashinfer.mla._sparse_mla_sm120", flashinfer)
    main, extra = cache(2, 256), cache(3, slots)
    main_slots, extra_slots = [0, 70, 511], [1, 2 * slots, 3 * slots - 1]

    def indices(ids):
        return torch.tensor([*ids, -1], dtype=torch.int32).repeat(tokens, 1, 1)

    flash_mla_sm120.flash_mla_with_kvcache_sm120(
        q=torch.zeros(tokens, 1, 2, 512, dtype=torch.bfloat16),
        k_cache=main,
        indices=indices(main_slots),
        head_dim_v=512,
        extra_k_cache=extra,
        extra_indices_in_kvcache=indices(extra_slots),
    )
    assert handed.extra.shape[1] == handed_slots
    assert handed.indices[0].tolist() == [*extra_slots, -1]
    for slot in main_slots:
        assert torch.equal(token(handed.main, slot), token(main, slot))
    for slot in extra_slots:
        assert torch.equal(token(handed.extra, slot), token(extra, slot))
