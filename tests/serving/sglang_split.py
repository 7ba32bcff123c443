"""The SGLang patch in the installed bundle, with its Triton kernels compiled for the GPU."""

import pytest
import torch
from support.sglang_pages import check_both_caches


@pytest.mark.parametrize(
    ("tokens", "slots", "kernel", "copied"),
    [
        (65, 2, "prefill", False),
        (65, 128, "prefill", True),
        (65, 256, "prefill", True),
        (1, 128, "decode", False),
        (64, 256, "decode", False),
    ],
)
def test_both_caches_keep_their_tokens(tokens, slots, kernel, copied):
    with torch.device("cuda"):
        check_both_caches(tokens, slots, kernel, copied)
