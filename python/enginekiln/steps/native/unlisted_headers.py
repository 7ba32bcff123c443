"""Finds the changed files that a source reads through another project's headers."""

import json
from collections import defaultdict
from posixpath import basename
from typing import NamedTuple

from enginekiln.engines.external import External, subproject_of
from enginekiln.gpu.arch import Archs
from enginekiln.steps.compiler import JOB, Job
from enginekiln.steps.native.changes import NativeChanges
from enginekiln.steps.native.cmake import is_build_file
from enginekiln.steps.native.source_jobs import ExtensionSources


class HeaderQuery(NamedTuple):
    """The question, for `header_lists`, of what each source of the unpatched release reads."""

    changes: NativeChanges
    archs: Archs

    def is_needed(self) -> bool:
        """Say whether the patches change a file other than a source or a build file."""
        return bool(self._builds())

    def _builds(self) -> set[External | None]:
        """Return the subprojects in which such a file changes. None is the engine's own build."""
        sides = self.changes.stock, self.changes.patched
        sources = {path for side in sides for own in side.extensions.values() for path in own}
        paths = {*sides[0].files, *sides[1].files} - sources
        changed = (path for path in paths if sides[0].files.get(path) != sides[1].files.get(path))
        return {subproject_of(p) for p in changed if not (is_build_file(p) or p.endswith(".md"))}

    def _sources(self) -> list[tuple[ExtensionSources, str]]:
        stock, builds = self.changes.stock, self._builds()
        extensions = [
            ExtensionSources(stock, e.name, self.archs, {}) for e in self.changes.extensions
        ]
        return [
            (extension, path)
            for extension in extensions
            for path, source in extension.sources.items()
            if subproject_of(path) in builds and not stock.obstacle([source])
        ]

    def header_sets(self) -> list[str]:
        """Name the sets of other projects' headers that the job needs."""
        return sorted({name for own, path in self._sources() for name in own.header_sets([path])})

    def job(self) -> dict[str, bytes]:
        """Return the members of the job's archive."""
        commands = [(path, extension.flags(path)) for extension, path in self._sources()]
        builds, files = self._builds(), self.changes.stock.files
        own = {path: data for path, data in files.items() if subproject_of(path) in builds}
        return {**own, JOB: Job("", "", commands).render()}

    def also_read(self, answer: bytes) -> dict[str, list[str]]:
        """List, for each source, the files of the tree that only the compiler found."""
        stock, sources = self.changes.stock, self._sources()
        added = self.changes.patched.files.keys() - stock.files.keys()
        found = defaultdict[str, set[str]](set)
        for file, indexes in json.loads(answer).items():
            namesakes = [new for new in added if basename(new) == basename(file)]
            if not (namesakes or file in stock.files):
                continue
            for extension, path in (sources[at] for at in indexes):
                source = extension.sources[path]
                read = [file] if file in stock.files else []
                read += [new for new in namesakes if _may_hide(new, file, source.command.includes)]
                found[path] |= set(read) - source.includes.files
        return {path: sorted(files) for path, files in sorted(found.items()) if files}


def _may_hide(new: str, header: str, folders: list[str]) -> bool:
    """Say whether a new file has the name by which a header is included, in one of the folders."""
    names = (new.removeprefix(f"{folder}/") for folder in (*folders, "."))
    return any(header.endswith(f"/{name}") for name in names)
