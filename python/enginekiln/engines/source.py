"""The source tree of a release, which patches apply to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from enginekiln.engines import engine_of
from enginekiln.engines.engine import SITE, Engine
from enginekiln.wheels.archive import Archive
from enginekiln.wheels.manifest import Upstream
from enginekiln.wheels.wheel import Wheel

SDIST_PIN = ".sdist"


class File(NamedTuple):
    data: bytes
    executable: bool = False


class SourceTree:
    """The wheel's package, and beside it what only the sdist has."""

    def __init__(self, wheel: Wheel, sdist: Archive | None) -> None:
        self.wheel, self._sdist = wheel, sdist
        self.engine: Engine = engine_of(wheel)

    def __str__(self) -> str:
        return f"{self.engine.name} {self.wheel.name.version}"

    @property
    def sdist(self) -> Upstream | None:
        return Upstream(*self._sdist.read(SDIST_PIN).decode().split()) if self._sdist else None

    @property
    def paths(self) -> list[str]:
        # An engine's wheel is one folder. Another package's may have modules beside its own.
        own = (
            self.wheel.names
            if self.engine.is_pruned
            else map(self.engine.tree_path, self.wheel.names)
        )
        names = {*own, *(self._sdist.names if self._sdist else ())}
        return sorted(names - {SDIST_PIN})

    def get(self, path: str) -> File | None:
        for archive, name in ((self.wheel, path.removeprefix(SITE)), (self._sdist, path)):
            if archive and name in archive:
                return File(bytes(archive.read(name)), archive.is_executable(name))
        return None


@contextmanager
def open_tree(wheel: Path, indexed_sdist: Path | None = None) -> Iterator[SourceTree]:
    with ExitStack() as stack:
        sdist = stack.enter_context(Archive(indexed_sdist)) if indexed_sdist else None
        yield SourceTree(stack.enter_context(Wheel(wheel)), sdist)
