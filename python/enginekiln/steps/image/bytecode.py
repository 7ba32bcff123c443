"""The bytecode of a layer's Python files."""

import marshal
import os
import posixpath
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.steps.image import compile_sources
from enginekiln.steps.image.layer import Entry, LayerFiles

_FILES_A_PROCESS = 500
_ENDING = f".cpython-{DEFAULT_PYTHON.replace('.', '')}.pyc"


def path_for(source: str) -> str:
    folder, name = posixpath.split(source)
    return f"{folder}/__pycache__/{name.removesuffix('.py')}{_ENDING}"


def paths_for(paths: Iterable[str]) -> list[str]:
    return [path_for(path) for path in paths if path.endswith(".py")]


def compiled(files: LayerFiles, python: Path) -> LayerFiles:
    """`python` is the pinned one. Bytecode is the same for every CPU."""
    sources = [
        (path, entry.content)
        for path, entry in sorted(files.items())
        if entry.content and path.endswith(".py") and not posixpath.dirname(path).endswith("/bin")
    ]

    def batch(start: int) -> LayerFiles:
        own = sources[start : start + _FILES_A_PROCESS]
        given = marshal.dumps([(f"/{path}", bytes(member.unpacked())) for path, member in own])
        command: list[str | Path] = [python, "-ISB", "-Wignore", compile_sources.__file__]
        done = subprocess.run(command, input=given, capture_output=True, check=False)
        if done.returncode:
            raise InputError(f"the pinned Python cannot compile {own[0][0]}: {decode(done.stderr)}")
        results = zip(own, marshal.loads(done.stdout), strict=True)
        return {path_for(path): Entry.file(code) for (path, _), code in results if code}

    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        batches = pool.map(batch, range(0, len(sources), _FILES_A_PROCESS))
        return {path: entry for found in batches for path, entry in found.items()}
    finally:
        pool.shutdown(cancel_futures=True)
