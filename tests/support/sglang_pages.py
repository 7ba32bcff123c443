"""Follows SGLang's SM120 attention through FlashInfer's dispatch, up to its compiled module."""

import re
from types import SimpleNamespace

import pytest
import torch

DATA, SCALES = 576, 8
HEADS, HEAD, TOP_K = 8, 512, 128


def cache(pages, slots, width=DATA + SCALES):
    stride = -(-slots * width // DATA) * DATA
    storage = torch.randint(0, 256, (pages, stride), dtype=torch.uint8)
    return storage.as_strided((pages, slots, 1, width), (stride, width, width, 1))


def token(pool, slot):
    """A page holds all its tokens' data, and then all their scales."""
    slots = pool.shape[1]
    page, index = divmod(slot, slots)
    raw = pool[page].flatten()
    return torch.cat([raw[index * DATA :][:DATA], raw[slots * DATA + index * SCALES :][:SCALES]])


class UnsupportedPagesError(Exception):
    pass


class Kernels:
    """Stands in for the compiled module, which only an SM120 GPU can run."""

    def __init__(self):
        from flashinfer.jit.env import FLASHINFER_CSRC_DIR

        source = (FLASHINFER_CSRC_DIR / "sparse_mla_sm120_prefill.cu").read_text()
        self.prefill_slots = set(map(int, re.findall(r"extra_page_block_size == (\d+)", source)))
        self.launches = []

    def sparse_mla_sm120_paged_attention(self, _q, main, *rest):
        *_, extra, indices, _ = rest
        if extra is not None and (
            extra.shape[1] not in self.prefill_slots or extra.shape[-1] != DATA + SCALES
        ):
            raise UnsupportedPagesError(extra.shape)
        self._launch("prefill", main, extra, indices)

    def sparse_mla_sm120_decode_dsv4(self, _q, main, *rest):
        *_, extra, indices, _, _ = rest
        self._launch("decode", main, extra, indices)

    def _launch(self, kernel, main, extra, indices):
        self.launches.append(
            SimpleNamespace(kernel=kernel, main=main, extra=extra, indices=indices)
        )


def attend(tokens, main, main_slots, extra, extra_slots):
    """Returns the one launch that SGLang's entry point leads to."""
    from flashinfer.mla import _sparse_mla_sm120 as dispatch
    from sglang.kernels.ops.attention.flash_mla_sm120 import flash_mla_with_kvcache_sm120

    def indices(ids):
        return torch.tensor(ids + [-1] * (TOP_K - len(ids)), dtype=torch.int32).repeat(tokens, 1, 1)

    kernels = Kernels()
    # These keep the module that they first loaded.
    dispatch.get_sparse_mla_sm120_module.cache_clear()
    dispatch._get_sparse_mla_decode_dsv4_module.cache_clear()
    dispatch._decode_dsv4_runner_singleton.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        built = SimpleNamespace(build_and_load=lambda: kernels)
        patch.setattr(dispatch, "gen_sparse_mla_sm120_module", lambda: built)
        flash_mla_with_kvcache_sm120(
            q=torch.zeros(tokens, 1, HEADS, HEAD, dtype=torch.bfloat16),
            k_cache=main,
            indices=indices(main_slots),
            head_dim_v=HEAD,
            extra_k_cache=extra,
            extra_indices_in_kvcache=None if extra is None else indices(extra_slots),
        )
    [launch] = kernels.launches
    return launch


def check_both_caches(tokens, slots, kernel, copied):
    main, extra = cache(2, 256), cache(3, slots)
    main_slots, extra_slots = [0, 70, 511], [1, 2 * slots, 3 * slots - 1]
    launch = attend(tokens, main, main_slots, extra, extra_slots)
    assert launch.kernel == kernel
    assert (launch.extra.data_ptr() != extra.data_ptr()) == copied
    assert launch.indices[launch.indices >= 0].tolist() == extra_slots * tokens
    for slot in main_slots:
        assert torch.equal(token(launch.main, slot), token(main, slot))
    for slot in extra_slots:
        assert torch.equal(token(launch.extra, slot), token(extra, slot))
