"""What a tree's build files compile: each extension's sources, and what each of those reads."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.engines.engine import is_cmake_source
from enginekiln.gpu.arch import ARCHITECTURES, Arch
from enginekiln.patches.patching import PatchedTree
from enginekiln.steps.native.cmake import EXTERNAL, Sources, Tools, derive, is_build_file
from enginekiln.steps.native.headers import CUTLASS
from enginekiln.steps.native.includes import Closure, Scanner
from enginekiln.steps.native.recipe import Unit


class Part(NamedTuple):
    """Another repository's sources, which upstream adds to an extension and no registry has."""

    project: str
    archs: list[str]

    def __str__(self) -> str:
        return f"without the ops of {self.project} on {', '.join(self.archs)}"


class Source(NamedTuple):
    unit: Unit
    closure: Closure


def native_sources(tree: PatchedTree) -> Sources:
    paths = sorted(set(filter(is_cmake_source, [*tree.source.paths, *tree.changes])))
    return {path: file.data for path in paths if (file := tree.get(path))}


class Survey:
    """By default over all architectures, as upstream's binary holds the host code of them all."""

    def __init__(
        self, written: Sources, tools: Tools, archs: Iterable[Arch] = ARCHITECTURES
    ) -> None:
        self.written, self.recipe = written, derive(written, archs, tools)
        self.files = {**written, **{p: encode(text) for p, text in self.recipe.generated.items()}}
        self._scanner = Scanner(self.files)
        self.extensions = {
            name: {unit.source: self._source(unit) for unit in units}
            for name, units in self.recipe.extensions.items()
        }

    def _source(self, unit: Unit) -> Source:
        if unit.source not in self.files:
            raise InputError(f"the build files list {unit.source}, which is not there. Add it.")
        forced = re.findall(r"(?m)^(?:-include|--pre-include)[=\n](.+)", "\n".join(unit.options))
        folders = [*unit.includes, *(o[2:] for o in unit.options if o.startswith("-I")), "."]
        closure = self._scanner.closure(unit.source, folders, forced)
        if closure.is_open:
            compiled = {each.source for units in self.recipe.extensions.values() for each in units}
            headers = (path for path in self.files.keys() - compiled if not is_build_file(path))
            closure = self._scanner.closure(unit.source, folders, headers)
        return Source(unit, closure)

    def obstacle(self, sources: Iterable[Source]) -> str | None:
        """Why these cannot be compiled."""
        for source in () if self.recipe.cutlass in CUTLASS else sources:
            if source.closure.needs_cutlass:
                revision = self.recipe.cutlass
                return f"{source.unit.source} needs CUTLASS {revision}, which no registry has"
        return None

    def steering(self, extension: str) -> set[str]:
        """The files that decide how it is compiled, or write some of its sources."""
        read = set[str]().union(*(s.closure.files for s in self.extensions[extension].values()))
        generated = read & self.recipe.generated.keys()
        build_files = set(filter(is_build_file, self.written))
        scripts = {path for path in build_files if path.startswith("csrc/")}
        # A script writes below its own folder. Those that it imports count too.
        writers = {
            s for s in scripts if any(g.startswith(posixpath.dirname(s) + "/") for g in generated)
        }
        text = b"".join(self.written[script] for script in writers)
        writers |= {s for s in scripts if f"from {posixpath.basename(s)[:-3]} ".encode() in text}
        return writers | {path for path in build_files - scripts if not path.startswith(EXTERNAL)}

    def parts(self, extension: str) -> list[Part]:
        parts = []
        for path in sorted(filter(lambda path: path.startswith(EXTERNAL), self.written)):
            text = decode(self.written[path])
            if re.search(rf"target_sources\(\s*{extension}\s", text):
                lists = re.findall(r'cuda_archs_loose_intersection\(\w+ "([^"]*)"', text)
                majors = set(map(int, re.findall(r"(\d+)\.", ";".join(lists))))
                archs = [str(arch) for arch in ARCHITECTURES if not majors or arch.major in majors]
                parts.append(Part(_project(path), archs))
        return parts

    def external_inputs(self) -> dict[str, str]:
        """The files of this tree that go into other repositories' extensions, and into which."""
        users = {}
        for path in filter(lambda path: path.startswith(EXTERNAL), self.written):
            users[path] = project = _project(path)
            for source in re.findall(r"(?<![\w/])csrc/[\w/.]+", decode(self.written[path])):
                users |= dict.fromkeys(self._scanner.closure(source, ["csrc"]).files, project)
        return users


def _project(path: str) -> str:
    return posixpath.basename(path).removesuffix(".cmake")
