"""Finds the headers that a source may include. It reads no `#if`, so it errs towards more."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from enginekiln.base.text import decode

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.M)


class Closure(NamedTuple):
    files: frozenset[str]  # The source, and the headers of the tree.
    outside: frozenset[str]  # As written.

    @property
    def needs_cutlass(self) -> bool:
        return any(name.startswith(("cutlass/", "cute/")) for name in self.outside)


class Scanner:
    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self._sources = sources
        self._named: dict[str, list[str]] = {}

    def closure(self, source: str, folders: list[str]) -> Closure:
        files, outside, waiting = {source}, set(), [source]
        while waiting:
            path = waiting.pop()
            for name in self._names_in(path):
                places = (posixpath.dirname(path), *folders)
                candidates = (posixpath.normpath(f"{place}/{name}") for place in places)
                if found := {candidate for candidate in candidates if candidate in self._sources}:
                    waiting += found - files
                    files |= found
                else:
                    outside.add(name)
        return Closure(frozenset(files), frozenset(outside))

    def _names_in(self, path: str) -> list[str]:
        if path not in self._named:
            self._named[path] = list(map(decode, _INCLUDE.findall(self._sources.get(path, b""))))
        return self._named[path]
