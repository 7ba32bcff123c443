"""Explains why a diff does not apply to a file, and finds the lines that come closest."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from enginekiln.patches.diff import Hunk


class Mismatch(NamedTuple):
    """The reason why a file's diff does not apply, which prints as a message."""

    file: str
    cause: str
    hunk: int | None = None  # Counted from 1.
    line: int | None = None  # Where the file's most similar lines start.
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
    """Return each index at which `block` occurs in `lines`."""
    if not block:
        return []
    size = len(block)
    return [i for i, line in enumerate(lines) if line == block[0] and lines[i : i + size] == block]


def allowed_places(hunk: Hunk, found: list[int], file_length: int) -> list[int]:
    """Return those of the places where a hunk's old lines were found that git would use."""
    if not hunk.lines[-1].startswith(" "):  # With no context below, it must end the file.
        found = [at for at in found if at + len(hunk.before) == file_length]
    # A hunk that names line 1 must start the file.
    return [at for at in found if at == 0 or (hunk.start or 0) > 1]


def hunk_mismatch(path: str, number: int, hunk: Hunk, lines: list[str]) -> Mismatch | None:
    """Return the reason why one hunk does not apply to these lines, if there is one."""
    found = places(lines, hunk.before)
    if allowed_places(hunk, found, len(lines)) or not (lines or hunk.before):
        return None
    if places(lines, hunk.after) and any(line[0] == "+" for line in hunk.lines):
        return Mismatch(path, "is there already: it is applied, or the patch is reversed", number)
    if found or not hunk.before:
        return Mismatch(path, "has too little context around it to be placed", number)
    at = nearest_start(lines, hunk)
    nearest = tuple(lines[at : at + len(hunk.before)])
    return Mismatch(path, "does not match the file", number, at + 1, nearest, tuple(hunk.before))


def nearest_start(lines: list[str], hunk: Hunk) -> int:
    """Return the index where most of the hunk's old lines match. Rare lines count more."""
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
