"""Finds the commit of a package that has no sdist and no tags, such as sglang-kernel.

Upstream builds and uploads it when a commit on the default branch changes its `version.py`. The
tag of the engine's release would be wrong, as the package's folder has often changed by then.
"""

import hashlib
import re
from collections.abc import Iterator

from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Engine, is_cmake_source
from enginekiln.fetch.history import first_commit_with
from enginekiln.fetch.transport import TransferError
from enginekiln.gpu import elf
from enginekiln.wheels.archive import Archive
from enginekiln.wheels.wheel import Wheel

# How a library declares an op to torch, as in `add(Tensor a, Tensor b) -> Tensor`.
_SCHEMA = re.compile(rb"(\w+)\(.*\) *->.+")
_BETWEEN_LITERALS = re.compile(rb'"(?:\s|//.*\n|/\*.*?\*/)*"')


def find_commit(engine: Engine, wheel: Wheel) -> str:
    """Return the commit that gave the package the wheel's version."""
    name = f"{engine.package}/version.py"
    if name not in wheel:
        raise InputError(f"they are unknown: it has no {name}.")
    data = bytes(wheel.read(name))
    blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()
    paths = [f"{folder}python/{name}" for folder in engine.folders]
    try:
        commit = first_commit_with(engine.repository, paths, blob)
    except TransferError as error:
        raise InputError(f"its commit cannot be fetched: {error}") from None
    if not commit:
        raise InputError(f"they are unknown: no commit of {engine.repository} has its {name}.")
    return commit


def differences(engine: Engine, wheel: Wheel, commit: Archive) -> Iterator[str]:
    """Yield each sign that a wheel was built from other sources than those of a packed commit.

    Upstream can repeat a failed build by hand, at a later commit.
    """
    inside = (name for name in commit.names if name.startswith(engine.folders))
    files = {engine.tree_path(name): name for name in inside}
    for name in (name for name in wheel.names if name.startswith(f"{engine.package}/")):
        if name.endswith(".py") and not (
            name in files and commit.read(files[name]) == wheel.read(name)
        ):
            yield f"its {name} differs"
    sources = b"".join(commit.read(name) for path, name in files.items() if is_cmake_source(path))
    sources = _BETWEEN_LITERALS.sub(b"", sources).replace(b'\\"', b'"')
    for name in filter(elf.is_library, wheel.names):
        for schema in filter(None, map(_SCHEMA.fullmatch, _strings(wheel.read(name)))):
            if schema[0] not in sources:
                yield f"its op {schema[1].decode()} differs"


def _strings(library: bytes | bytearray) -> list[bytes]:
    section = elf.sections(library).get(".rodata") if library.startswith(elf.MAGIC) else None
    return bytes(library[section.start : section.stop]).split(b"\0") if section else []
