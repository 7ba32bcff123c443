"""Keeps what FlashInfer compiled from other sources away from a patched FlashInfer.

A patched wheel carries a copy of this file, so it imports nothing from enginekiln.
"""

import importlib.util
import os
import sys
from pathlib import Path

_BASE = "FLASHINFER_WORKSPACE_BASE"
_OURS = (".cache", "flashinfer-patched")


def isolate(patch_set: str, changes_kernels: bool) -> None:
    base = Path(os.environ.get(_BASE) or Path.home())
    if base.parts[-3:-1] == _OURS:  # A parent process has been here.
        base = base.parents[2]
    # Its cache is keyed on the version alone.
    os.environ[_BASE] = str(base.joinpath(*_OURS, patch_set))
    if importlib.util.find_spec("flashinfer_cubin") is None:
        # These are downloaded, not compiled, so they are still good.
        os.environ.setdefault("FLASHINFER_CUBIN_DIR", str(base / ".cache/flashinfer/cubins"))
    if changes_kernels:
        # Its prebuilt modules would win over the sources.
        sys.modules["flashinfer_jit_cache"] = None  # type: ignore[assignment]
