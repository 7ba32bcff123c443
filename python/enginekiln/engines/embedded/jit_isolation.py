"""Gives a patched package JIT caches of its own, so that it never loads unpatched kernels.

Built wheels carry a copy of this file, so it imports nothing from enginekiln.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path

_SITE = Path(__file__).parent.parent
_STOCK = "stock"
_MARK = "enginekiln-patched"
_FLASHINFER_BASE = "FLASHINFER_WORKSPACE_BASE"
_FLASHINFER_OURS = (".cache", "flashinfer-patched")


def isolate_flashinfer(patch_set: str, changes_kernels: bool) -> None:
    """Move FlashInfer's cache to a folder for these patches."""
    if patch_set == _STOCK:
        return
    base = Path(os.environ.get(_FLASHINFER_BASE) or Path.home())
    if base.parts[-3:-1] == _FLASHINFER_OURS:  # A parent process has been here.
        base = base.parents[2]
    # Its cache is keyed on the version alone.
    os.environ[_FLASHINFER_BASE] = str(base.joinpath(*_FLASHINFER_OURS, patch_set))
    if importlib.util.find_spec("flashinfer_cubin") is None:
        # These are downloaded, not compiled, so they are still good.
        os.environ.setdefault("FLASHINFER_CUBIN_DIR", str(base / ".cache/flashinfer/cubins"))
    if changes_kernels:
        # Its prebuilt modules would win over the sources.
        sys.modules["flashinfer_jit_cache"] = None  # type: ignore[assignment]


def isolate_vllm(patch_set: str) -> None:
    """Move vLLM's cache to a folder for these patches, and fill it with what was prebuilt."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    base = _key_on(patch_set, "VLLM_CACHE_ROOT", usual)
    if importlib.util.find_spec("vllm_prebuilt"):
        root = Path(os.environ.get("VLLM_CACHE_ROOT") or base).expanduser()
        importlib.import_module("vllm_prebuilt").install(root, _SITE)


def isolate_sglang(patch_set: str) -> None:
    """Move SGLang's cache to a folder for these patches, and offer it the prebuilt kernels."""
    base = _key_on(patch_set, "SGLANG_CACHE_DIR", "~/.cache/sglang")
    # SGLang would move FlashInfer's cache too, which no patch to SGLang can outdate.
    os.environ.setdefault(_FLASHINFER_BASE, base)
    if importlib.util.find_spec("sglang_prebuilt"):
        importlib.import_module("sglang_prebuilt").install()


def _key_on(patch_set: str, variable: str, usual: str) -> str:
    """Move an engine's caches into a folder for these patches, and return where they were."""
    # torch.compile traces the companions' code too, so their patches count.
    neighbours = " ".join(os.listdir(_SITE))
    found = re.findall(r"[+.]sm\d+\.(p[0-9a-f]{10})\b[\w.]*\.dist-info", neighbours)
    key = "-".join(sorted({patch_set, *found} - {_STOCK}))

    def move(name: str, folder: str) -> str:
        # A parent process may have been here.
        base, _, keyed = os.path.expanduser(folder).partition(f"/{_MARK}/")
        below = keyed.partition("/")[2]
        if key or keyed:
            os.environ[name] = str(Path(base, _MARK, key, below) if key else Path(base, below))
        return base

    if inductor := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        move("TORCHINDUCTOR_CACHE_DIR", inductor)
    return move(variable, os.environ.get(variable) or usual)
