"""Generates the modules that a built wheel runs at import: the GPU check and the JIT set-up."""

import ast
from pathlib import Path

from enginekiln.base.text import decode_saved, encode
from enginekiln.engines import embedded
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import ARCHITECTURES, Archs, backend_of

_MODULE, _TOOLKIT, _JIT = "_enginekiln_guard", "_enginekiln_toolkit", "_enginekiln_jit"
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
    return backend_of(archs).import_check(engine.name, archs, ARCHITECTURES) + others.encode()


def jit_modules(engine: Engine, patch_set: str, changes_kernels: bool = False) -> dict[str, bytes]:
    """Return the modules that find a CUDA toolkit and separate the JIT caches, by path."""
    if not engine.isolation:
        return {}
    isolate = engine.isolation.format(patch_set=patch_set, changes_kernels=changes_kernels)
    return {
        f"{engine.package}/{_TOOLKIT}.py": _copy(embedded.path("toolkit"), "offer()"),
        f"{engine.package}/{_JIT}.py": _copy(embedded.path("jit_isolation"), isolate),
    }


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
