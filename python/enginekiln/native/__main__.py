"""For Bazel's repository rule: writes the patched native sources, and their targets.

Each action depends on the contents of its own files, so a new copy recompiles only what changed.
"""

import json
import sys
from pathlib import Path

from enginekiln import atomic
from enginekiln.arch import parse_arch
from enginekiln.archive import Archive
from enginekiln.errors import InputError, exit_code_of
from enginekiln.native import build_file, choice
from enginekiln.native.cmake import Tools, derive
from enginekiln.native.sources import patched, read_sdist
from enginekiln.series import read_series


def main(request: dict[str, str]) -> None:
    arch, tools = parse_arch(request["arch"]), Tools(Path(request["tools"]))
    stock = read_sdist(Path(request["sdist"]))
    with Archive(Path(request["wheel"])) as wheel:
        shipped = set(wheel.names)
    folder = Path(request["patches"])
    try:
        applied = patched(
            stock, read_series(folder, request["shown_as"]) if folder.is_dir() else []
        )
    except InputError:
        applied = None
    text, stale, possible = "", [], []
    # Otherwise the action that applies the series stops the build, and says why.
    if applied:
        sources, touched = applied
        stale = choice.stale(touched, stock, sources, shipped, tools)
        compilable = [e for e in choice.extensions_of(sources, shipped, tools) if not e.obstacle]
        possible = [extension.name for extension in compilable]
        notices = {
            extension.name: f"{extension.name} is compiled {part}: no registry has their sources."
            for extension in compilable
            for part in extension.lacks
            if str(arch) in part.archs
        }
        recipe = derive(sources, [arch], tools)
        files = choice.with_generated(sources, recipe)
        text, used = build_file.targets(
            recipe, files, possible, notices, arch, request["root"], request["lane"]
        )
        for path in used:
            atomic.write_bytes(Path(path), files[path])
    for name, extensions in (("stale", stale), ("possible", possible)):
        text += f"filegroup(name = {name!r}, srcs = {extensions!r})\n"
    Path("targets.txt").write_text(text)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(json.loads(sys.argv[1]))))
