"""Finds the headers that a source may include. It ignores `#if`, so it may find too many."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from enginekiln.base.text import decode

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.M)
_COMPUTED = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w", re.M)


class Includes(NamedTuple):
    """What a source includes, directly or through other headers."""

    files: frozenset[str]  # The source, and the headers of the tree.
    outside: frozenset[str]  # The headers that the tree lacks, as the source names them.
    has_computed_include: bool  # A macro names a header, which could be any file.

    @property
    def needs_cutlass(self) -> bool:
        return any(name.startswith(("cutlass/", "cute/")) for name in self.outside)


class IncludeScanner:
    """Follows `#include` lines through a source tree, and reads each file once."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self._sources = sources
        self._named: dict[str, list[str]] = {}
        self._open: set[str] = set()

    def includes(self, source: str, folders: list[str], forced: Iterable[str] = ()) -> Includes:
        """Search `folders` for what a source includes. `forced` are those of `-include` options."""
        files, outside, waiting = {source}, set(), [source]
        while waiting:
            path = waiting.pop()
            for name in (*self._names_in(path), *(forced if path == source else ())):
                places = (posixpath.dirname(path), *folders)
                candidates = (posixpath.normpath(f"{place}/{name}") for place in places)
                if found := {candidate for candidate in candidates if candidate in self._sources}:
                    waiting += found - files
                    files |= found
                else:
                    outside.add(name)
        return Includes(frozenset(files), frozenset(outside), not self._open.isdisjoint(files))

    def _names_in(self, path: str) -> list[str]:
        if path not in self._named:
            text = self._sources.get(path, b"")
            self._named[path] = list(map(decode, _INCLUDE.findall(text)))
            self._open.update([path] if _COMPUTED.search(text) else [])
        return self._named[path]
