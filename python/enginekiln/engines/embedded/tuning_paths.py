"""Makes the Inductor kernels of a kernel cache find their tuning results on this machine.

Inductor pickles each kernel with the absolute path of its tuning result, inside files that have
checksums. A recorded kernel would miss its result, be tuned again, and write to the folder that
`warm` used, which may be read-only or another user's here.

Built wheels carry a copy of this file, so it imports nothing from enginekiln.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Sequence

RECORDING_PREFIX = "enginekiln-warm-"  # Of the name of the folder that has a recording's caches.
_CACHES = "torch._inductor.remote_cache"


def _local_path(key: str) -> str:
    """Move a recorded tuning result's path into Inductor's cache, which has the same subfolders."""
    if not (f"/{RECORDING_PREFIX}" in key and key.endswith(".best_config")):
        return key
    cache = importlib.import_module("torch._inductor.runtime.runtime_utils").cache_dir()
    return os.path.join(cache, *key.split("/")[-2:])


def _with_local_path(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def call(cache: object, key: str, *others: object) -> object:
        return method(cache, _local_path(key), *others)

    return call


def _redirect(caches: types.ModuleType) -> None:
    for name in ("get", "put"):
        setattr(caches.RemoteCache, name, _with_local_path(getattr(caches.RemoteCache, name)))


class _Redirecting(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        _redirect(module)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Waits for Inductor's import, as the engine sets variables that torch reads at its own."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _CACHES else None
        if spec and spec.origin:
            spec.loader = _Redirecting(name, spec.origin)
        return spec


def install() -> None:
    """Redirect those paths from now on. The engine calls this when it is imported."""
    if _CACHES in sys.modules:
        _redirect(sys.modules[_CACHES])
    else:
        sys.meta_path.insert(0, _AfterImport())
