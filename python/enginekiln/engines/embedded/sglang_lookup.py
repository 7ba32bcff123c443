"""Hands SGLang the kernels that were built beforehand, if their sources are still the same.

SGLang's own cache is keyed on the host's compiler and headers, so no other machine can fill it.
This file is the `__init__` of the package `sglang_prebuilt`, so it imports nothing from enginekiln.
"""

import hashlib
import importlib.abc
import importlib.machinery
import json
import sys
import types
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LOADER = "sglang.kernels.jit.utils.compile.loader"


def key_of(spec: Any, site: Path) -> str:  # noqa: ANN401 - SGLang's BuildSpec
    """Hash all that SGLang asks of a kernel: sources, exports, flags and the architecture."""
    fields = [(name, getattr(spec, name)) for name in sorted(type(spec).__annotations__)]
    return hashlib.sha256(repr(fields).replace(f"{site}/", "").encode()).hexdigest()


def _library_for(spec: object, site: Path) -> Path | None:
    """Return the prebuilt library for a request, unless one of its sources has changed."""
    here = Path(__file__).parent
    entry = json.loads((here / "index.json").read_bytes()).get(key_of(spec, site))
    if entry and all(
        (site / name).is_file() and hashlib.sha256((site / name).read_bytes()).hexdigest() == digest
        for name, digest in entry["sources"].items()
    ):
        return here / str(entry["library"])
    return None


def _extend(loader: Any) -> None:  # noqa: ANN401 - SGLang's module
    """Make SGLang's loader look among the prebuilt kernels first."""
    site = Path(loader.__file__).resolve().parents[LOADER.count(".")]
    find = loader._find_prebuilt

    def find_ours_first(*, spec: object, scope: Path) -> Path | None:
        library = None if loader.envs.SGLANG_JIT_FORCE_RECOMPILE.get() else _library_for(spec, site)
        try:
            # SGLang removes the folder of a library that fails to load, so it never gets one.
            if library and loader._load(library) is not None:
                return library
        except RuntimeError as error:
            warnings.warn(f"{library} does not load: {error}", RuntimeWarning, stacklevel=1)
        found: Path | None = find(spec=spec, scope=scope)
        return found

    loader._find_prebuilt = find_ours_first


class _AfterImport(importlib.abc.MetaPathFinder):
    """Extends the loader once SGLang imports it, as importing it now would load torch too early."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == LOADER else None
        if spec and spec.origin:
            spec.loader = _Extending(name, spec.origin)
        return spec


class _Extending(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if hasattr(module, "_find_prebuilt"):
            _extend(module)


def install() -> None:
    """Add the import hook. The patched SGLang calls this when it is imported."""
    # Other hooks stay ahead of it, as that of `enginekiln warm` must.
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _AfterImport())
