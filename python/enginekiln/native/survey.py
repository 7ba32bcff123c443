"""What a release's build files say, for the command line."""

import zipfile
from typing import NamedTuple

from enginekiln import atomic
from enginekiln.engine import is_cmake_source
from enginekiln.fetch.store import exclusive, fetch_all, folder_for
from enginekiln.folders import project_folder
from enginekiln.lane import Release
from enginekiln.native import choice
from enginekiln.native.cmake import Tools
from enginekiln.overlay import compiled_paths
from enginekiln.patching import PatchedTree
from enginekiln.pin import read_lock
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


def _tools() -> Tools:
    pins = read_lock(project_folder() / "third_party/toolchains/cmake.json")
    tools = Tools(folder_for("cmake", pins))
    with exclusive(tools.site):
        if not tools.site.is_dir():
            with atomic.replacing(tools.site) as scratch:
                for path in fetch_all(pins):
                    with zipfile.ZipFile(path) as wheel:
                        wheel.extractall(scratch)
                Tools(scratch).cmake.chmod(0o755)
    return tools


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
    stale = choice.stale(touched, stock, patched, shipped, _tools())
    found = choice.extensions_of(patched, shipped, _tools())
    return [
        Surveyed(e.name, e.sources, e.name in stale, e.obstacle, list(map(str, e.lacks)))
        for e in found
    ]
