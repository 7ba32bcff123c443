"""What a release's build files say, for the command line."""

from typing import NamedTuple

from enginekiln.engine import is_cmake_source
from enginekiln.fetch.store import unpacked_wheels
from enginekiln.lane import Release
from enginekiln.native import choice
from enginekiln.native.cmake import Tools
from enginekiln.overlay import compiled_paths
from enginekiln.patching import PatchedTree
from enginekiln.releases import open_release
from enginekiln.series import Patch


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
    chosen = choice.choose(touched, stock, patched, shipped, Tools(unpacked_wheels("cmake")))
    return [
        Surveyed(e.name, e.sources, e.name in chosen.stale, e.obstacle, list(map(str, e.lacks)))
        for e in chosen.extensions
    ]
