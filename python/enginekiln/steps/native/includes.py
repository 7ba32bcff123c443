"""Finds the headers of the engine's tree that a source may include, without a compiler.

It ignores `#if`, so it may find too many. `header_lists` adds those that only a compiler finds.
"""

import codecs
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from enginekiln.base.text import decode

_SPLICE = re.compile(rb"\\[ \t]*(?:\r\n?|\n)")
_GAP = rb"(?:[ \t\f\v]|/\*(?:[^*]|\*(?!/))*\*/)*"
# The group is missing where a macro names the header. What precedes the `#` is checked apart, as
# a pattern that starts with a line's start is slow to search for.
_INCLUDE = re.compile(
    rb"(?:#|%%:)%s(?:include(?:_next)?|import)\b%s(?:[<\"]([^>\"\n]+)[>\"]|\w)" % (_GAP, _GAP)
)
_TESTED = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^>"\n]+)')
_BEFORE_A_DIRECTIVE = (b"\n", b"\r", b"*/", codecs.BOM_UTF8)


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
            text = _SPLICE.sub(b"", b"\n" + self._sources.get(path, b""))
            named = [match[1] for match in _INCLUDE.finditer(text) if _is_directive(match)]
            self._named[path] = list(map(decode, [*filter(None, named), *_TESTED.findall(text)]))
            self._open.update([] if all(named) else [path])
        return self._named[path]


def _is_directive(match: re.Match[bytes]) -> bool:
    line = match.string[match.string.rfind(b"\n", 0, match.start()) : match.start()]
    return line.rstrip(b" \t\f\v").endswith(_BEFORE_A_DIRECTIVE)
