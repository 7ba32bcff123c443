"""What a release's build files say, for the command line."""

from typing import NamedTuple

from enginekiln.build.native import choice
from enginekiln.build.native.cmake import Tools
from enginekiln.build.overlay import compiled_paths
from enginekiln.engines.engine import is_cmake_source
from enginekiln.fetch.toolchains import installed
from enginekiln.lanes.lane import Release
from enginekiln.lanes.releases import open_release
from enginekiln.patches.patching import PatchedTree
from enginekiln.patches.series import Patch


class Surveyed(NamedTuple):
    name: str
    sources: int
    compiled: bool  # Because a patch touches it.
    obstacle: str | None
    lacks: list[str]

    def __str__(self) -> str:
        state = "is compiled for the patches" if self.compiled else "can be compiled"
        return f"{self.name} " + (
            f"cannot be compiled: {self.obstacle}"
            if self.obstacle
            else ", ".join([state, *self.lacks])
        )


def survey(release: Release, patches: list[Patch]) -> list[Surveyed]:
    with open_release(release) as source:
        if not (source.engine.compiles and source.get("CMakeLists.txt")):
            return []
        tree, touched = PatchedTree(source), dict[str, str]()
        for patch in patches:
            touched |= dict.fromkeys(compiled_paths(tree, patch), patch.source)
            tree.apply(patch)
        paths = set(filter(is_cmake_source, [*source.paths, *tree.changes]))
        stock, patched = (
            {path: file.data for path in paths if (file := side.get(path))}
            for side in (source, tree)
        )
        shipped = set(source.wheel.names)
    chosen = choice.choose(touched, stock, patched, shipped, Tools(installed("cmake")))
    return [
        Surveyed(e.name, e.sources, e.name in chosen.stale, e.obstacle, list(map(str, e.lacks)))
        for e in chosen.extensions
    ]
