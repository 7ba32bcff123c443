"""For Bazel's repository rule: writes the plan's native sources, and their targets.

Each action depends on the contents of its own files, so a new copy recompiles only what changed.
"""

import json
import sys
import tempfile
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.build.native import build_file, choice
from enginekiln.build.native.cmake import Tools, derive
from enginekiln.build.plan import make_plan
from enginekiln.engines.sdist import index_sdist
from enginekiln.engines.source import SourceTree, open_tree
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.grafting import SOURCES, graft
from enginekiln.lanes.lane import Lane
from enginekiln.patches.series import read_series_if_any


def _targets(base: SourceTree, request: dict[str, str]) -> tuple[str, list[str], list[str]]:
    """BUILD text, the stale extensions, and all that can be compiled.

    There are none for a series that is refused: the action that makes its plan says why.
    """
    try:
        patches = read_series_if_any(Path(request["patches"]))
    except InputError:
        return "", [], []
    target = Lane.read(Path(request["lock"])).target
    arch, tools = parse_arch(request["arch"]), Tools(Path(request["tools"]), target.cpu)
    plan = make_plan(base, patches, target, lambda: tools.site, survey=True)
    if plan.refusal or not plan.native:
        return "", [], []
    compilable = [extension for extension in plan.native.extensions if not extension.obstacle]
    sources = choice.native_sources(plan.tree)
    recipe = derive(sources, [arch], tools)
    files = choice.with_generated(sources, recipe)
    text, used = build_file.targets(
        recipe, files, compilable, arch, request["root"], request["lane"]
    )
    for path in used:
        atomic.write_bytes(Path(path), files[path])
    return text, plan.stale, [extension.name for extension in compilable]


def main(request: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        lock, indexed = Path(request["lock"]), Path(scratch, SOURCES)
        release, wheel, sdist = (
            Lane.read(lock).release,
            Path(request["wheel"]),
            Path(request["sdist"]),
        )
        if release.source:
            graft(wheel, sdist, lock.with_name(release.source.file), release.version, Path(scratch))
            (wheel,) = Path(scratch).glob("*.whl")
        else:
            index_sdist(sdist, indexed)
        with open_tree(wheel, indexed) as base:
            text, stale, possible = _targets(base, request)
    for name, members in (("stale", stale), ("possible", possible)):
        text += f"filegroup(name = {name!r}, srcs = {members!r})\n"
    Path("targets.txt").write_text(text)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(json.loads(sys.argv[1]))))
