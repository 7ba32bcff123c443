"""Compiles a layer's Python files to bytecode, so that a container does not do so at each start."""

import marshal
import os
import posixpath
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginekiln.base import processes
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.steps.image import compile_sources
from enginekiln.steps.image.layer import Entry, LayerFiles

_FILES_PER_PROCESS = 500


def version_of(python: Path) -> str:
    """Return the version of the pinned Python in a folder, such as 3.12."""
    # conda-forge's builds also have a link named python3.1.
    return max((path.name for path in python.glob("bin/python3.*[0-9]")), key=len)[len("python") :]


def path_for(source: str, version: str) -> str:
    """Return the path of a source file's bytecode."""
    folder, name = posixpath.split(source)
    return f"{folder}/__pycache__/{name[: -len('.py')]}.cpython-{version.replace('.', '')}.pyc"


def with_paths(paths: Collection[str], version: str) -> list[str]:
    """Return the paths, followed by those of their bytecode."""
    return [*paths, *(path_for(path, version) for path in paths if path.endswith(".py"))]


def compiled(files: LayerFiles, python: Path) -> LayerFiles:
    """Return the bytecode files for a layer. `python` is the folder of the pinned Python.

    Bytecode is the same for every CPU, so this also works for an image of another CPU.
    """
    version = version_of(python)
    sources = {
        path: entry.content
        for path, entry in sorted(files.items())
        if entry.content and path.endswith(".py") and not posixpath.dirname(path).endswith("/bin")
    }

    def compile_batch(start: int) -> LayerFiles:
        paths = list(sources)[start : start + _FILES_PER_PROCESS]
        given = marshal.dumps([(f"/{path}", bytes(sources[path].unpacked())) for path in paths])
        program = python.absolute() / f"bin/python{version}"
        done = processes.run([program, "-ISB", "-Wignore", compile_sources.__file__], stdin=given)
        if done.returncode:
            cause = decode(done.stderr).strip()
            raise InputError(f"the pinned Python cannot compile {paths[0]}: {cause}")
        results = zip(paths, marshal.loads(done.stdout), strict=True)
        return {path_for(path, version): Entry.file(code) for path, code in results if code}

    # After a failure, `map` cancels the batches that have not started.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        batches = pool.map(compile_batch, range(0, len(sources), _FILES_PER_PROCESS))
        return {path: entry for found in batches for path, entry in found.items()}
