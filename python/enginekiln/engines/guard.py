"""The code that a wheel runs at import: the GPU check, the toolkit, and its caches' keys."""

import ast
from pathlib import Path

from enginekiln.engines import embedded
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import ARCHITECTURES, Archs, backend_of

_MODULE, _TOOLKIT, _JIT = "_enginekiln_guard", "_enginekiln_toolkit", "_enginekiln_jit"
IMPORT = f"from . import {_MODULE}".encode()


def module_path(engine: Engine) -> str:
    return f"{engine.package}/{_MODULE}.py"


def init_path(engine: Engine) -> str:
    return f"{engine.package}/__init__.py"


def _copy(file: Path, call: str) -> bytes:
    return file.read_bytes() + f"\n\n{call}\n".encode()


def module_source(engine: Engine, archs: Archs) -> bytes:
    others = f"from . import {_TOOLKIT}, {_JIT}\n" if engine.isolation else ""
    return backend_of(archs).import_check(engine.name, archs, ARCHITECTURES) + others.encode()


def jit_modules(engine: Engine, patch_set: str, changes_kernels: bool = False) -> dict[str, bytes]:
    """For a package that compiles at run time."""
    if not engine.isolation:
        return {}
    isolate = engine.isolation.format(patch_set=patch_set, changes_kernels=changes_kernels)
    return {
        f"{engine.package}/{_TOOLKIT}.py": _copy(embedded.path("toolkit"), "offer()"),
        f"{engine.package}/{_JIT}.py": _copy(embedded.path("jit_isolation"), isolate),
    }


def with_import(init: bytes) -> bytes:
    """Import the guard first: after the docstring and `__future__`, before any extension."""
    module = ast.parse(init)
    preamble = int(ast.get_docstring(module) is not None)
    preamble += sum(isinstance(s, ast.ImportFrom) and s.module == "__future__" for s in module.body)
    lines = init.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    if preamble:
        at = module.body[preamble - 1].end_lineno or 0
    else:
        at = next((i for i, line in enumerate(lines) if not line.startswith(b"#")), len(lines))
    head = b"".join(lines[:at])
    if head and not head.endswith(b"\n"):
        head += b"\n"
    return head + IMPORT + b"\n" + b"".join(lines[at:])
