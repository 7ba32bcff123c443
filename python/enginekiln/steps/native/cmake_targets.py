"""Describes an engine's extension modules: their sources, and the headers that each includes."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.engines.engine import is_cmake_source
from enginekiln.engines.external import subproject_of
from enginekiln.gpu.arch import ARCHITECTURES, Archs
from enginekiln.patches.patching import PatchedTree
from enginekiln.steps.native.cmake import EXTERNAL, SourceFiles, Tools, configure, is_build_file
from enginekiln.steps.native.configuration import CompileCommand
from enginekiln.steps.native.headers import CUTLASS
from enginekiln.steps.native.includes import Includes, IncludeScanner

# For each source, the files of the tree that the compiler reads and no `#include` line leads to.
AlsoRead = Mapping[str, list[str]]
# Where a source finds headers, if we do not know its command.
SHARED_FOLDERS = ["csrc", "include"]


class ExternalProject(NamedTuple):
    """Another repository's sources, which upstream adds to an extension and no registry has."""

    project: str
    archs: list[str]

    def __str__(self) -> str:
        return f"without the ops of {self.project} on {', '.join(self.archs)}"


class SourceFile(NamedTuple):
    """A source's compile command, and the files that it includes."""

    command: CompileCommand
    includes: Includes


def native_sources(tree: PatchedTree) -> SourceFiles:
    """Return the contents of a tree's C++, CUDA and CMake files, by path."""
    paths = sorted(set(filter(is_cmake_source, [*tree.source.paths, *tree.changes])))
    return {path: file.data for path in paths if (file := tree.get(path))}


class CMakeTargets:
    """The extensions that a tree's build files define.

    They are for all architectures by default, as upstream's binary holds the host code of all.
    """

    def __init__(
        self,
        written: SourceFiles,
        tools: Tools,
        also_read: AlsoRead,
        archs: Archs = ARCHITECTURES,
    ) -> None:
        self.also_read, self._archs = also_read, archs
        self.written, self.configuration = written, configure(written, archs, tools)
        generated = {path: encode(text) for path, text in self.configuration.generated.items()}
        self.files = {**written, **generated}
        self._scanner = IncludeScanner(self.files)
        self.extensions = {
            name: {command.source: self._source(command) for command in commands}
            for name, commands in self.configuration.extensions.items()
        }

    def _source(self, command: CompileCommand) -> SourceFile:
        if command.source not in self.files:
            raise InputError(f"the build files list {command.source}, which is not there. Add it.")
        forced = re.findall(
            r"(?m)^(?:-include|-imacros|--pre-include)[=\n](.+)", "\n".join(command.options)
        )
        forced += self.also_read.get(command.source, ())
        folders = [*command.includes, *(o[2:] for o in command.options if o.startswith("-I")), "."]
        includes = self._scanner.includes(command.source, folders, forced)
        if includes.has_computed_include:
            extensions = self.configuration.extensions.values()
            compiled = {each.source for commands in extensions for each in commands}
            own = (p for p in self.files if subproject_of(p) == subproject_of(command.source))
            headers = (path for path in own if not (path in compiled or is_build_file(path)))
            includes = self._scanner.includes(command.source, folders, [*forced, *headers])
        return SourceFile(command, includes)

    def obstacle(self, sources: Iterable[SourceFile]) -> str | None:
        """Say why some sources cannot be compiled, or return None if they can."""
        for source in sources:
            path = source.command.source
            if source.includes.needs_cutlass and (revision := self.cutlass_of(path)) not in CUTLASS:
                return f"{path} needs CUTLASS {revision}, which no registry has"
        return None

    def cutlass_of(self, path: str) -> str:
        """Name the revision of CUTLASS that a source is compiled with."""
        external = subproject_of(path)
        return external.cutlass_pin if external else self.configuration.cutlass

    def build_files_of(self, extension: str) -> set[str]:
        """Return the files that decide how an extension is compiled, or generate its sources."""
        read = set[str]().union(*(s.includes.files for s in self.extensions[extension].values()))
        generated = read & self.configuration.generated.keys()
        # The engine's build files set up another repository's build, and not the reverse.
        repositories = {None, *map(subproject_of, self.extensions[extension])}
        build_files = {
            path
            for path in filter(is_build_file, self.written)
            if subproject_of(path) in repositories
        }
        scripts = {path for path in build_files if path.startswith("csrc/")}
        # A script writes below its own folder. Those that it imports count too.
        writers = {
            s for s in scripts if any(g.startswith(posixpath.dirname(s) + "/") for g in generated)
        }
        text = b"".join(self.written[script] for script in writers)
        writers |= {s for s in scripts if f"from {posixpath.basename(s)[:-3]} ".encode() in text}
        return writers | {path for path in build_files - scripts if not path.startswith(EXTERNAL)}

    def external_projects(self, extension: str) -> list[ExternalProject]:
        """List the other repositories whose sources upstream compiles into an extension."""
        projects = []
        for path in sorted(filter(lambda path: path.startswith(EXTERNAL), self.written)):
            text = decode(self.written[path])
            if re.search(rf"target_sources\(\s*{extension}\s", text):
                lists = re.findall(r'cuda_archs_loose_intersection\(\w+ "([^"]*)"', text)
                majors = set(map(int, re.findall(r"(\d+)\.", ";".join(lists))))
                archs = [str(arch) for arch in self._archs if not majors or arch.major in majors]
                projects.append(ExternalProject(_project(path), archs))
        return projects

    def external_inputs(self) -> dict[str, set[str]]:
        """List, for each extension from another repository, the files of this tree that it uses."""
        inputs = {}
        for path in filter(lambda path: path.startswith(EXTERNAL), self.written):
            sources = re.findall(r"(?<![\w/])csrc/[\w/.]+", decode(self.written[path]))
            read = (self._scanner.includes(source, SHARED_FOLDERS).files for source in sources)
            inputs[_project(path)] = {path}.union(*read)
        return inputs


def _project(path: str) -> str:
    return posixpath.basename(path).removesuffix(".cmake")
