"""Explains why a file's hunks do not fit it."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from enginekiln.base.text import decode, lines_of
from enginekiln.patches.diff import FileDiff, Hunk


class Mismatch(NamedTuple):
    file: str
    cause: str
    hunk: int | None = None  # Counted from 1.
    line: int | None = None  # Where the nearest lines start.
    nearest: tuple[str, ...] = ()
    expected: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"{self.file}: " + (f"hunk {self.hunk} " if self.hunk else "") + self.cause
        if self.line is None:
            return text
        text += f"\n  The nearest lines start at line {self.line} (- the patch, + the file):"
        rows = list(difflib.unified_diff(self.expected, self.nearest, n=2))[3:]
        return text + "".join(f"\n    {row.rstrip()}" for row in rows[:40])


def places(lines: Sequence[str | None], block: list[str]) -> list[int]:
    """Each index at which `block` stands in `lines`."""
    if not block:
        return []
    size = len(block)
    return [i for i, line in enumerate(lines) if line == block[0] and lines[i : i + size] == block]


def find_mismatch(diff: FileDiff, data: bytes | None, target_exists: bool) -> Mismatch | None:
    """`data` is the file that the diff starts from; `target_exists` is about its new path."""
    if diff.old and data is None:
        return Mismatch(diff.old, "there is no such file")
    if diff.new and diff.new != diff.old and target_exists:
        return Mismatch(diff.new, "the patch adds this file, which exists already")
    if data is None:
        return None
    lines = lines_of(decode(data))
    for number, hunk in enumerate(diff.hunks, 1):
        if mismatch := hunk_mismatch(diff.path, number, hunk, lines):
            return mismatch
    return None


def hunk_mismatch(path: str, number: int, hunk: Hunk, lines: list[str]) -> Mismatch | None:
    found = places(lines, hunk.before)
    # Git ties a hunk to the file's end if no context follows, and to its start at line 1.
    anchored = [
        at
        for at in found
        if (hunk.lines[-1][0] == " " or at + len(hunk.before) == len(lines))
        and (at == 0 or (hunk.start or 0) > 1)
    ]
    if anchored or not (lines or hunk.before):
        return None
    if places(lines, hunk.after) and any(line[0] == "+" for line in hunk.lines):
        return Mismatch(path, "is there already: it is applied, or the patch is reversed", number)
    if found or not hunk.before:
        return Mismatch(path, "has too little context around it to be placed", number)
    at = nearest_start(lines, hunk)
    nearest = tuple(lines[at : at + len(hunk.before)])
    return Mismatch(path, "does not match the file", number, at + 1, nearest, tuple(hunk.before))


def nearest_start(lines: list[str], hunk: Hunk) -> int:
    """The start that lines up most of the hunk's text, counting rare lines for more."""
    where: dict[str, list[int]] = {}
    for index, line in enumerate(lines):
        where.setdefault(line.strip(), []).append(index)
    stated = max(min((hunk.start or 1) - 1, len(lines) - 1), 0)
    votes = {stated: 0.0}
    for offset, line in enumerate(hunk.before):
        matches = where.get(line.strip(), [])
        for index in matches:
            start = max(index - offset, 0)
            votes[start] = votes.get(start, 0) + 1 / len(matches)
    return max(votes, key=lambda start: (votes[start], -abs(start - stated)))
