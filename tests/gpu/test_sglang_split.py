"""The SGLang patch, with its Triton kernels compiled for the GPU."""

import importlib.util
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch
from support.runfiles import runfile
from support.sglang_pages import check_both_caches

MODULE = "sglang/kernels/ops/attention/flash_mla_sm120.py"


@pytest.fixture
def patched(tmp_path, monkeypatch):
    """The wheel's module alone: on a GPU, the rest of SGLang needs its own lane's runtime."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path.parent / "triton"))
    backend = SimpleNamespace(get=lambda: "flashinfer")
    resources = SimpleNamespace(buffers={})
    for name, members in {
        "environ": {"envs": SimpleNamespace(SGLANG_SM120_FLASHMLA_BACKEND=backend)},
        "utils": {"is_hip": lambda: False},
        "runtime_context": {"get_resources": lambda: resources},
    }.items():
        monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", SimpleNamespace(**members))
    path = zipfile.ZipFile(runfile("SGLANG_WHEEL")).extract(MODULE, tmp_path)
    spec = importlib.util.spec_from_file_location("flash_mla_sm120", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("tokens", [65, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize(("slots", "handed_slots"), [(2, 2), (128, 64), (256, 64)])
def test_both_caches_keep_their_tokens(patched, monkeypatch, tokens, slots, handed_slots):
    with torch.device("cuda"):
        check_both_caches(patched, monkeypatch, tokens, slots, handed_slots)
