"""Applies hunks as `patch` does: at the nearest lines that fit, with fuzz if none fit exactly."""

from itertools import takewhile
from typing import NamedTuple

from enginekiln.patches.diff import Hunk
from enginekiln.patches.mismatch import hunk_mismatch, places

_MAX_FUZZ = 2
# Where `patch` and `git apply` would choose different places, one must be this many times nearer.
_CLEARLY_NEARER = 4


class MisfitError(Exception):
    """A diff does not fit the files. The message says where, and what to do."""


class Placed(NamedTuple):
    """A file's lines after its hunks are applied."""

    lines: list[str]
    remarks: list[str]  # One for each hunk that needed fuzz, or that fitted in several places.
    last_is_fuzzy: bool


def place_hunks(path: str, lines: list[str], hunks: tuple[Hunk, ...], may_fuzz: bool) -> Placed:
    """Apply each hunk to `lines`. Raise MisfitError if one fits nowhere, or is ambiguous."""
    # `grown` is the net count of added lines. `drift` is how far the last hunk was from its stated
    # line, and `done` is the line after it.
    remarks, grown, drift, done, fuzz = [], 0, 0, 0, 0
    for number, whole in enumerate(hunks, 1):
        name = f"{path}: hunk {number}"
        hunk, fuzz, found = _least_fuzz(whole, lines, done, _MAX_FUZZ if may_fuzz else 0)
        stated = None if hunk.start is None else hunk.start - bool(hunk.before) + grown
        if not hunk.before:
            if lines and (stated is None or stated + drift > len(lines)):
                raise MisfitError(f"{name} is ambiguous: it has no context. Add some.")
            at = max(stated + drift, 0) if lines and stated is not None else 0
        elif found:
            at = _nearest(name, found, stated, drift)
        else:
            raise MisfitError(
                f"{hunk_mismatch(path, number, whole, lines)}\nImport it on the release that it "
                "was written for, and after the patches that it needs."
            )
        if fuzz:
            remarks.append(f"{name} fits at line {at + 1} only with fuzz {fuzz}")
        if len(found) > 1 and stated is not None and at != stated:
            remarks.append(f"{name} fits in {len(found)} places, and went to line {at + 1}")
        lines = lines[:at] + hunk.after + lines[at + len(hunk.before) :]
        done, grown = at + len(hunk.after), grown + len(hunk.after) - len(hunk.before)
        drift = drift if stated is None else at - stated
    return Placed(lines, remarks, fuzz > 0)


def _context_sizes(hunk: Hunk) -> tuple[int, int]:
    """Count the unchanged lines at the hunk's start, and those at its end."""
    first, last = (
        len(list(takewhile(lambda line: line[0] == " ", side)))
        for side in (hunk.lines, hunk.lines[::-1])
    )
    return first, last


def _trimmed(hunk: Hunk, fuzz: int) -> Hunk:
    """Drop `fuzz` lines of outer context. A side with less context loses as many fewer."""
    first, last = _context_sizes(hunk)
    first, last = (max(min(fuzz + size - max(first, last), size), 0) for size in (first, last))
    start = None if hunk.start is None else hunk.start + first
    return Hunk(start, hunk.lines[first : len(hunk.lines) - last])


def _least_fuzz(
    whole: Hunk, lines: list[str], done: int, max_fuzz: int
) -> tuple[Hunk, int, list[int]]:
    """Find the least fuzz that fits. Return the trimmed hunk, the fuzz and the line indexes."""
    for fuzz in range(max_fuzz + 1):
        hunk = _trimmed(whole, fuzz)
        if fuzz and not "".join(hunk.before).strip():
            break
        if found := places(lines, hunk.before):
            found = [at for at in found if at >= done] or found
            # To both `patch` and git, short context on one side means the file's start or end.
            first, last = _context_sizes(hunk)
            ends = [at for at in found if last < first and at + len(hunk.before) == len(lines)]
            starts = [at for at in found if first < last and at == 0 and hunk.start == 1]
            return hunk, fuzz, ends or starts or found
        # With more fuzz, a hunk that is applied already would be applied a second time.
        if places(lines, hunk.after):
            break
    return whole, 0, []


def _nearest(name: str, found: list[int], stated: int | None, drift: int) -> int:
    """Choose among the places where a hunk fits, or refuse if its line number does not decide.

    `patch` expects a hunk to have moved as far as the one before it, and git does not.
    """
    if len(found) == 1:
        return found[0]
    if stated is not None:
        best, second, *_ = sorted(found, key=lambda at: (abs(at - stated - drift), -at))
        for_git = min(found, key=lambda at: (abs(at - stated), -at))
        expected = stated + drift
        if best == for_git or _CLEARLY_NEARER * abs(best - expected) < abs(second - expected):
            return best
    where = ", ".join(str(at + 1) for at in found[:8])
    raise MisfitError(
        f"{name} is ambiguous: it fits at lines {where}. Give it more context, or its line number."
    )
