"""For Bazel's repository rule: writes the patched native sources, and their targets.

Each action depends on the contents of its own files, so a new copy recompiles only what changed.
"""

import json
import sys
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.build.native import build_file, choice
from enginekiln.build.native.cmake import Tools, derive
from enginekiln.build.native.sources import patched, read_sdist
from enginekiln.gpu.arch import parse_arch
from enginekiln.patches.series import read_series_if_any
from enginekiln.wheels.archive import Archive


def main(request: dict[str, str]) -> None:
    arch, tools = parse_arch(request["arch"]), Tools(Path(request["tools"]))
    stock = read_sdist(Path(request["sdist"]))
    with Archive(Path(request["wheel"])) as wheel:
        shipped = set(wheel.names)
    try:
        applied = patched(stock, read_series_if_any(Path(request["patches"]), request["shown_as"]))
    except InputError:
        applied = None
    text, stale, possible = "", list[str](), []
    # Otherwise the action that applies the series stops the build, and says why.
    if applied:
        sources, touched = applied
        extensions, stale = choice.choose(touched, stock, sources, shipped, tools)
        compilable = [extension for extension in extensions if not extension.obstacle]
        possible = [extension.name for extension in compilable]
        recipe = derive(sources, [arch], tools)
        files = choice.with_generated(sources, recipe)
        text, used = build_file.targets(
            recipe, files, compilable, arch, request["root"], request["lane"]
        )
        for path in used:
            atomic.write_bytes(Path(path), files[path])
    for name, members in (("stale", stale), ("possible", possible)):
        text += f"filegroup(name = {name!r}, srcs = {members!r})\n"
    Path("targets.txt").write_text(text)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(json.loads(sys.argv[1]))))
