"""Presents a release's wheel and sdist as the one source tree that patches apply to."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines import engine_of
from enginekiln.engines.engine import SITE, Engine
from enginekiln.wheels.archive import Archive, Member
from enginekiln.wheels.manifest import Upstream
from enginekiln.wheels.wheel import Wheel

SDIST_PIN = ".sdist"
# The member that lists a fork's changed native files. Their old contents follow, after a colon.
_COMPILED_FROM = ".compiled-from"


class File(NamedTuple):
    """A file's contents and mode."""

    data: bytes
    executable: bool = False


class SourceTree:
    """The files of the wheel, and beside them those that only the sdist has."""

    def __init__(self, wheel: Wheel, sdist: Archive | None) -> None:
        self.wheel, self._sdist = wheel, sdist
        self.engine: Engine = engine_of(wheel)

    def __str__(self) -> str:
        return f"{self.engine.name} {self.wheel.name.version}"

    @property
    def sdist(self) -> Upstream | None:
        """The sdist's file name and hash, if there is one."""
        return Upstream(*self._sdist.read(SDIST_PIN).decode().split()) if self._sdist else None

    @property
    def paths(self) -> list[str]:
        """The paths of all files, sorted."""
        own = self.wheel.names
        # An engine's wheel is one folder. Another package's may have modules beside its own.
        if not self.engine.is_pruned:
            own = list(map(self.engine.tree_path, own))
        names = {*own, *(self._sdist.names if self._sdist else ())}
        return sorted(n for n in names - {SDIST_PIN} if not n.startswith(_COMPILED_FROM))

    @cached_property
    def compiled_from(self) -> dict[str, File | None]:
        """The native files that a fork has changed, as they were when its binaries were built."""
        listed = self.get(_COMPILED_FROM)
        paths = json.loads(listed.data) if listed else []
        return {path: self.get(f"{_COMPILED_FROM}:{path}") for path in paths}

    def removed_members(self, overrides: Mapping[str, object]) -> list[str]:
        """List the wheel's files in the optional parts that a lane's overrides remove.

        Refuse a fork that has changed the sources of another such part, as its binary is stale.
        """
        removed = []
        for part in self.engine.optional:
            members = [name for name in self.wheel.names if re.fullmatch(part.members, name)]
            if not overrides.get(part.package, True):
                removed += members
            elif part.is_among(self.compiled_from):
                raise InputError(
                    f"the source tree changes the {part.name} of {self.engine.name}, which "
                    "enginekiln cannot compile. Give --binaries a nightly with the same "
                    f"{part.sources[0]}. Or, to serve without them, pin the lane with "
                    f"`--remove {part.package}`."
                )
        return removed

    def has_in_sdist(self, path: str) -> bool:
        return bool(self._sdist and path in self._sdist)

    def get(self, path: str) -> File | None:
        """Read a file, or return None if the tree has none at that path."""
        for archive, name in ((self.wheel, path.removeprefix(SITE)), (self._sdist, path)):
            if archive and name in archive:
                return File(bytes(archive.read(name)), archive.is_executable(name))
        return None


def compiled_from_members(files: Mapping[str, File | None]) -> Iterator[Member]:
    """Yield the members of an indexed sdist from which `SourceTree.compiled_from` reads these."""
    yield Member.compress(_COMPILED_FROM, json.dumps(list(files)).encode())
    for path, file in files.items():
        if file:
            yield Member.compress(f"{_COMPILED_FROM}:{path}", *file, level=1)


@contextmanager
def open_tree(wheel: Path, indexed_sdist: Path | None = None) -> Iterator[SourceTree]:
    """Open a wheel, and the result of `index_sdist` if it has an sdist."""
    with ExitStack() as stack:
        sdist = stack.enter_context(Archive(indexed_sdist)) if indexed_sdist else None
        yield SourceTree(stack.enter_context(Wheel(wheel)), sdist)
