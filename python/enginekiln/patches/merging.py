"""Merges a patch that no longer applies into a newer release, or reports its conflicts."""

import difflib
import tempfile
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import git
from enginekiln.base.text import decode, encode, lines_of
from enginekiln.patches.diff import FileDiff, Hunk
from enginekiln.patches.mismatch import Mismatch, hunk_mismatch, nearest_start, places
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.replay import path_mismatch, store_result
from enginekiln.patches.series import Patch

# How many lines around its best match are searched for the rest of a hunk.
_MARGIN = 20


class MergeResult(NamedTuple):
    status: str  # "merged", "upstreamed" or "conflict".
    files: Files
    mismatches: tuple[Mismatch, ...] = ()


def merge(tree: PatchedTree, patch: Patch) -> MergeResult:
    """Merge a patch into the tree's files, without changing the tree."""
    diff = tree.localize(patch)
    before = {path: tree.get(path) for path in diff.paths}
    files = dict(before)
    drifted: list[Mismatch] = []
    conflicts: list[Mismatch] = []
    for file in diff.files:
        _merge_file(file, files, drifted, conflicts)
    if conflicts:
        return MergeResult("conflict", {}, tuple(conflicts))
    if files == before:
        return MergeResult("upstreamed", {})
    return MergeResult("merged", files, tuple(drifted))


def _merge_file(
    diff: FileDiff, files: Files, drifted: list[Mismatch], conflicts: list[Mismatch]
) -> None:
    """Merge one file's diff into `files`.

    A hunk that does not apply as it is goes to `drifted` if it merges, and to `conflicts` if not.
    """
    old, new = files[diff.old] if diff.old else None, files[diff.new] if diff.new else None
    if old is None and diff.new is None:
        return
    added = (line for hunk in diff.hunks for line in hunk.after)
    if diff.old is None and new and decode(new.data) == "".join(added):  # Upstream has added it.
        return
    if diff.old and old is None and new:  # Upstream has renamed it too.
        diff, old = diff._replace(old=diff.new), new
    if mismatch := path_mismatch(diff, files):
        conflicts.append(mismatch)
        return
    lines = lines_of(decode(old.data)) if old else []
    for number, hunk in enumerate(diff.hunks, 1):
        mismatch = hunk_mismatch(diff.path, number, hunk, lines)
        merged = _merge_hunk(hunk, lines)
        if mismatch:
            (conflicts if merged is None else drifted).append(mismatch)
        lines = lines if merged is None else merged
    if diff.new is None and lines:
        conflicts.append(Mismatch(diff.path, "the patch deletes this file, which has changed"))
    store_result(diff, old, encode("".join(lines)), files)


def _merge_hunk(hunk: Hunk, lines: list[str]) -> list[str] | None:
    """Return the lines with the hunk merged in, or None for a conflict.

    The base of the three-way merge is the hunk's own old text, so the old release is not needed.
    """
    before, after = hunk.before, hunk.after
    if not lines and not before:
        return after
    if len(after) >= len(before) and places(lines, after):
        return lines
    if found := places(lines, before):
        at = min(found, key=lambda place: abs(place - (hunk.start or 1)))
        return lines[:at] + after + lines[at + len(before) :]
    if places(lines, after):
        return lines
    if not (span := _counterpart(hunk, lines)):
        return None
    with tempfile.TemporaryDirectory() as name:
        sides = {"upstream": lines[span.start : span.stop], "base": before, "patched": after}
        for side, text in sides.items():
            Path(name, side).write_bytes(encode("".join(text)))
        result = git.run(Path(name), "merge-file", "--stdout", *sides)
    if result.returncode:
        return None
    return lines[: span.start] + lines_of(decode(result.stdout)) + lines[span.stop :]


def _counterpart(hunk: Hunk, lines: list[str]) -> range | None:
    """Find the lines that the hunk's old text has become, if most of that text survives."""
    before, at = hunk.before, nearest_start(lines, hunk)
    offset = max(at - _MARGIN, 0)
    window = lines[offset : at + len(before) + _MARGIN]
    matcher = difflib.SequenceMatcher(None, before, window, autojunk=False)
    blocks = [
        b for b in matcher.get_matching_blocks() if "".join(before[b.a : b.a + b.size]).strip()
    ]
    surviving = sum(bool(line.strip()) for b in blocks for line in before[b.a : b.a + b.size])
    if 2 * surviving <= sum(bool(line.strip()) for line in before):
        return None
    first, last = blocks[0], blocks[-1]
    return range(max(offset + first.b - first.a, 0), offset + last.b + len(before) - last.a)
