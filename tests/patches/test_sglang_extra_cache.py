"""SGLang's own Triton kernels do the split, interpreted."""

import pytest
from sglang.kernels.ops.attention import flash_mla_sm120
from support.sglang_pages import check_both_caches


@pytest.mark.parametrize("tokens", [65, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize(
    ("slots", "handed_slots"),
    [
        (2, 2),
        (64, 64),
        (96, 96),
        pytest.param(128, 64, marks=pytest.mark.needs_patch),
        pytest.param(256, 64, marks=pytest.mark.needs_patch),
    ],
)
def test_both_caches_keep_their_tokens(monkeypatch, tokens, slots, handed_slots):
    check_both_caches(flash_mla_sm120, monkeypatch, tokens, slots, handed_slots)
