"""The native part of a source tree, before and after a series."""

import tarfile
from pathlib import Path

from enginekiln.build.native.cmake import Sources
from enginekiln.engines.engine import is_cmake_source
from enginekiln.engines.source import File
from enginekiln.patches.patching import Files, git_apply
from enginekiln.patches.series import Patch


def read_sdist(sdist: Path) -> Sources:
    sources = {}
    with tarfile.open(sdist, "r|*") as tar:
        for entry in tar:
            path = entry.name.partition("/")[2]
            wanted = entry.isfile() and is_cmake_source(path) and ".." not in path.split("/")
            if wanted and (content := tar.extractfile(entry)):
                sources[path] = content.read()
    return sources


def patched(stock: Sources, patches: list[Patch]) -> tuple[Sources, dict[str, str]] | None:
    """The sources, and the patch that changes each. None if a patch does not apply."""
    files: Files = {path: File(data) for path, data in stock.items()}
    touched: dict[str, str] = {}
    for patch in patches:
        native = tuple(file for file in patch.diff.files if any(map(is_cmake_source, file.paths)))
        diff = patch.diff._replace(files=native)
        result = git_apply(diff, {path: files.get(path) for path in diff.paths})
        if isinstance(result, str):
            return None
        files |= result
        touched |= dict.fromkeys(diff.paths, patch.source)
    return {path: file.data for path, file in files.items() if file}, touched
