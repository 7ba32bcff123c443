"""For Bazel's repository rule: writes the patched native sources, and their targets.

Each action depends on the contents of its own files, so a new copy recompiles only what changed.
"""

import json
import sys
import tarfile
from pathlib import Path

from enginekiln import atomic
from enginekiln.arch import parse_arch
from enginekiln.archive import Archive
from enginekiln.engine import is_cmake_source
from enginekiln.errors import InputError, exit_code_of
from enginekiln.native import build_file, choice
from enginekiln.native.cmake import Sources, Tools, derive
from enginekiln.patching import Files, git_apply
from enginekiln.series import Patch, read_series
from enginekiln.source import File


def _stock_sources(sdist: Path) -> Sources:
    sources = {}
    with tarfile.open(sdist, "r|*") as tar:
        for entry in tar:
            path = entry.name.partition("/")[2]
            wanted = entry.isfile() and is_cmake_source(path) and ".." not in path.split("/")
            if wanted and (content := tar.extractfile(entry)):
                sources[path] = content.read()
    return sources


def _patched(stock: Sources, patches: list[Patch]) -> tuple[Sources, dict[str, str]] | None:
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


def main(request: dict[str, str]) -> None:
    arch, tools = parse_arch(request["arch"]), Tools(Path(request["tools"]))
    stock = _stock_sources(Path(request["sdist"]))
    with Archive(Path(request["wheel"])) as wheel:
        shipped = set(wheel.names)
    folder = Path(request["patches"])
    try:
        applied = _patched(
            stock, read_series(folder, request["shown_as"]) if folder.is_dir() else []
        )
    except InputError:
        applied = None
    text, stale, possible = "", [], []
    # Otherwise the action that applies the series stops the build, and says why.
    if applied:
        sources, touched = applied
        stale = choice.stale(touched, stock, sources, shipped, tools)
        possible = [e.name for e in choice.extensions_of(sources, shipped, tools) if not e.obstacle]
        recipe = derive(sources, [arch], tools)
        files = choice.with_generated(sources, recipe)
        text, used = build_file.targets(
            recipe, files, possible, arch, request["root"], request["sdk"]
        )
        for path in used:
            atomic.write_bytes(Path(path), files[path])
    for name, extensions in (("stale", stale), ("possible", possible)):
        text += f"filegroup(name = {name!r}, srcs = {extensions!r})\n"
    Path("targets.txt").write_text(text)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(json.loads(sys.argv[1]))))
