"""Generates the modules that a built wheel runs at import: the GPU check and the JIT set-up."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path

from enginekiln.base.text import decode_saved, encode
from enginekiln.engines import embedded
from enginekiln.engines.embedded.jit_isolation import Cache, place_caches
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import Archs, backend_of

_MODULE, _TOOLKIT, _JIT = "_enginekiln_guard", "_enginekiln_toolkit", "_enginekiln_jit"
_KERNELS, _TUNING = "_enginekiln_kernels", "_enginekiln_tuning"
# The end of a serving engine's `_JIT`. The GPU check is half imported then, with its functions.
_WITH_KERNEL_CACHE = f"""\
from . import {_KERNELS}, {_TUNING}
from .{_MODULE} import candidate_gpus

GPUS = candidate_gpus()
{_KERNELS}.install({{isolate}}, [gpu.name for gpu in GPUS])"""
IMPORT = f"from . import {_MODULE}".encode()


def module_path(engine: Engine) -> str:
    """Return the path of the GPU check in the engine's wheel."""
    return f"{engine.package}/{_MODULE}.py"


def init_path(engine: Engine) -> str:
    """Return the path of the package's `__init__.py`, which imports the check."""
    return f"{engine.package}/__init__.py"


def _copy(file: Path, call: str) -> bytes:
    """Return an embedded module's source, with a call added at its end."""
    return file.read_bytes() + f"\n\n{call}\n".encode()


def module_source(engine: Engine, archs: Archs) -> bytes:
    """Return the source of the GPU check for a wheel that serves these architectures."""
    others = f"from . import {_TOOLKIT}, {_JIT}\n" if engine.isolation else ""
    return backend_of(archs).import_check(engine.name, archs) + others.encode()


def jit_modules(engine: Engine, patch_set: str, changes_kernels: bool = False) -> dict[str, bytes]:
    """Return the modules that find a toolkit, and separate and fill the JIT caches, by path."""
    if not engine.isolation:
        return {}
    isolate = engine.isolation.format(patch_set=patch_set, changes_kernels=changes_kernels)
    modules = {_TOOLKIT: _copy(embedded.path("toolkit"), "offer()")}
    if engine.serves:
        modules[_KERNELS] = embedded.path("kernel_cache").read_bytes()
        modules[_TUNING] = _copy(embedded.path("tuning_paths"), "install()")
        isolate = _WITH_KERNEL_CACHE.format(isolate=isolate)
    modules[_JIT] = _copy(embedded.path("jit_isolation"), isolate)
    return {f"{engine.package}/{name}.py": source for name, source in modules.items()}


def installed_caches(engine: Engine, site: Path, variables: Mapping[str, str]) -> dict[str, Cache]:
    """Work out, without importing an installed engine, where its import would put each cache."""
    source = (site / engine.package / f"{_JIT}.py").read_text()
    patch_set = re.findall(r"isolate_\w+\('(\w+)'", source)[-1]
    return place_caches(engine.name, patch_set, site, dict(variables))


def with_import(init: bytes) -> bytes:
    """Add the check's import to `__init__.py`, right after its docstring and `__future__` lines."""
    module = ast.parse(init)
    preamble = int(ast.get_docstring(module) is not None)
    preamble += sum(isinstance(s, ast.ImportFrom) and s.module == "__future__" for s in module.body)
    lines = encode(decode_saved(init, "__init__.py")).splitlines(keepends=True)
    if preamble:
        at = module.body[preamble - 1].end_lineno or 0
    else:
        at = next((i for i, line in enumerate(lines) if not line.startswith(b"#")), len(lines))
    head = b"".join(lines[:at])
    if head and not head.endswith(b"\n"):
        head += b"\n"
    return head + IMPORT + b"\n" + b"".join(lines[at:])
