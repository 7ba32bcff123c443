"""Makes a wheel say, at import, that it is on the wrong GPU."""

import ast
from pathlib import Path

from enginekiln.arch import Arch
from enginekiln.engine import Engine

_MODULE = "_enginekiln_guard"
IMPORT = f"from . import {_MODULE}".encode()


def module_path(engine: Engine) -> str:
    return f"{engine.package}/{_MODULE}.py"


def init_path(engine: Engine) -> str:
    return f"{engine.package}/__init__.py"


def module_source(engine: Engine, arch: Arch) -> bytes:
    call = f'\n\nrequire("{engine.name}", "{arch}")\n'
    return Path(__file__).with_name("gpus.py").read_bytes() + call.encode()


def jit_isolation(patch_set: str, changes_kernels: bool) -> tuple[str, bytes, bytes]:
    """For a patched FlashInfer: a module's path, its source, and the line that imports it."""
    call = f"\n\nisolate({patch_set!r}, changes_kernels={changes_kernels})\n"
    source = Path(__file__).with_name("jit_isolation.py").read_bytes() + call.encode()
    return "flashinfer/_enginekiln_jit.py", source, b"from . import _enginekiln_jit"


def with_import(init: bytes, line: bytes = IMPORT) -> bytes:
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
    return head + line + b"\n" + b"".join(lines[at:])
