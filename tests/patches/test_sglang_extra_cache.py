"""SGLang's own Triton kernels do the split, interpreted."""

import pytest
from support.sglang_pages import UnsupportedPagesError, attend, cache, check_both_caches


@pytest.mark.needs_patch(raises=UnsupportedPagesError)
@pytest.mark.parametrize("slots", [128, 256])
def test_prefill_gets_large_pages_split(slots):
    check_both_caches(65, slots, "prefill", copied=True)


@pytest.mark.parametrize("slots", [2, 64])
def test_prefill_reads_pages_that_it_supports_in_place(slots):
    check_both_caches(65, slots, "prefill", copied=False)


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("slots", [2, 64, 96, 128, 256])
def test_decode_reads_any_pages_in_place(tokens, slots):
    check_both_caches(tokens, slots, "decode", copied=False)


def test_a_layer_without_an_extra_cache_gets_none():
    assert attend(65, cache(1, 64), [0], None, None).extra is None


@pytest.mark.parametrize(("slots", "width"), [(96, 584), (128, 528), (128, 288)])
def test_pages_that_cannot_be_split_are_still_refused(slots, width):
    with pytest.raises(UnsupportedPagesError):
        attend(65, cache(1, 64), [0], cache(3, slots, width), [0])
