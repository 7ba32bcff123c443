"""The SGLang patch, with its Triton kernels compiled for the GPU."""

import pytest
import torch
from support.runfiles import install, runfile
from support.sglang_pages import check_both_caches


@pytest.fixture(autouse=True, scope="module")
def _patched_sglang(tmp_path_factory):
    home = tmp_path_factory.mktemp("sglang")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.syspath_prepend(install(runfile("SGLANG_WHEEL"), home / "site"))
        yield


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
