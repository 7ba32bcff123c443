"""Applies a diff in pure Python, to predict and check what `git apply` does.

git can report success after skipping a file or guessing a hunk's place. This module refuses such
patches and explains why, and `patching` compares git's result with the one computed here.
"""

from enginekiln.base.text import decode, encode, lines_of
from enginekiln.engines.source import File
from enginekiln.patches.diff import FileDiff, Hunk, is_blob
from enginekiln.patches.hunk_reader import MAX_STRIPPED_CONTEXT
from enginekiln.patches.mismatch import Mismatch, allowed_places, hunk_mismatch, places

# Files by path. None stands for a file that does not exist.
Files = dict[str, File | None]


def replay(diffs: tuple[FileDiff, ...], before: Files) -> Files | Mismatch:
    """Return the files after the diffs are applied, or the reason why they do not apply."""
    files = dict(before)
    for diff in diffs:
        old = files[diff.old] if diff.old else None
        if mismatch := path_mismatch(diff, files):
            return mismatch
        data = _apply_hunks(diff, old.data if old else b"")
        if isinstance(data, Mismatch):
            return data
        if data and not diff.new:
            return Mismatch(diff.path, "the patch deletes this file, but not all of its lines")
        store_result(diff, old, data, files)
    return files


def path_mismatch(diff: FileDiff, files: Files) -> Mismatch | None:
    """Return a mismatch if the diff's old file is missing, or its new path is taken."""
    if diff.old and not files[diff.old]:
        return Mismatch(diff.old, "there is no such file")
    if diff.new and diff.new != diff.old and files[diff.new]:
        return Mismatch(diff.new, "the patch adds this file, which exists already")
    return None


def store_result(diff: FileDiff, old: File | None, data: bytes, files: Files) -> None:
    """Put a file's new content at the diff's new path, and remove the old path unless copied."""
    if diff.old and not diff.copied:
        files[diff.old] = None
    if diff.new:
        was_executable = bool(old and old.executable)
        files[diff.new] = File(data, was_executable if diff.executable is None else diff.executable)


def cut_off(diff: FileDiff, before: bytes, after: bytes | None) -> Mismatch | None:
    """Return a mismatch if the diff ends abruptly, and the files show that its end is missing.

    `after` is None if the diff did not apply. A diff that ends properly is not checked against its
    `index` line, because editing a patch by hand leaves that line stale.
    """
    if not (diff.open_ended and diff.hunks):
        return None
    has_blob_id = diff.new_blob and diff.new and (not diff.old or is_blob(before, diff.old_blob))
    if has_blob_id and not (after is not None and is_blob(after, diff.new_blob)):
        return Mismatch(
            diff.path,
            "the patch is cut off: it stops short, and does not give the file of its `index` line. "
            "Get it again or, if it was edited by hand, remove that line",
        )
    lines, last = lines_of(decode(before)), diff.hunks[-1].before
    if not places(lines, last) and places(lines, last[:-MAX_STRIPPED_CONTEXT]):
        return Mismatch(
            diff.path, "the patch seems cut off, as only its last lines do not fit. Get it again"
        )
    return None


def _apply_hunks(diff: FileDiff, data: bytes) -> bytes | Mismatch:
    lines = lines_of(decode(data))
    # The same lines, with None for those that a hunk wrote, which no later hunk may match.
    unused: list[str | None] = list(lines)
    has_blob_id, shift = is_blob(data, diff.old_blob), 0
    for number, hunk in enumerate(diff.hunks, 1):
        before, after = hunk.before, hunk.after
        stated = max((hunk.start or 0) - bool(before) + shift, 0)
        at = _find_place(hunk, unused, stated, has_blob_id)
        if at is None:
            return cut_off(diff, data, None) or _explain(diff.path, number, hunk, lines)
        lines[at : at + len(before)] = after
        unused[at : at + len(before)] = [None] * len(after)
        shift += len(after) - len(before)
    result = encode("".join(lines))
    if not all(line.endswith("\n") for line in lines[:-1]):
        return Mismatch(diff.path, "the patch would join two lines, as one of them has no line end")
    return cut_off(diff, data, result) or result


def _find_place(hunk: Hunk, lines: list[str | None], stated: int, has_blob_id: bool) -> int | None:
    """Return the index where git would apply a hunk, or None if git would fail or guess."""
    before = hunk.before
    if not before:
        # A pure insertion has only its line number. Trust that at the file's end, or if the blob
        # id shows that the diff was made from this very file.
        is_sure = stated == len(lines) or (has_blob_id and stated < len(lines))
        return stated if is_sure else None if lines else 0
    fits_there = lines[stated : stated + len(before)] == before
    found = [stated] if fits_there else places(lines, before)
    if not hunk.has_context:
        return found[0] if len(found) == 1 else None
    allowed = allowed_places(hunk, found, len(lines))
    return min(allowed, key=lambda at: (abs(at - stated), -at), default=None)


def _explain(path: str, number: int, hunk: Hunk, lines: list[str]) -> Mismatch:
    if not hunk.has_context and (not hunk.before or places(lines, hunk.before)):
        cause = (
            "has no context, and nothing else shows where it belongs. Make the diff with context, "
            "or let `enginekiln import` place it by its line number"
        )
        return Mismatch(path, cause, number)
    cause = "has too little context around it to be placed, or overlaps another hunk"
    return hunk_mismatch(path, number, hunk, lines) or Mismatch(path, cause, number)
