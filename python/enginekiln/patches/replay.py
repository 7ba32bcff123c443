"""Works out what a diff must give without git, so that git's result can be held against it."""

from enginekiln.base.text import decode, encode, lines_of
from enginekiln.engines.source import File
from enginekiln.patches.diff import FileDiff, Hunk, is_blob
from enginekiln.patches.hunk_reader import MAX_STRIPPED_CONTEXT
from enginekiln.patches.mismatch import Mismatch, find_mismatch, hunk_mismatch, places

Files = dict[str, File | None]


def replay(diffs: tuple[FileDiff, ...], before: Files) -> Files | Mismatch:
    files = dict(before)
    for diff in diffs:
        old = files[diff.old] if diff.old else None
        exists = files[diff.path] is not None
        if mismatch := find_mismatch(diff._replace(hunks=()), old.data if old else None, exists):
            return mismatch
        data = _edited(diff, old.data if old else b"")
        if isinstance(data, Mismatch):
            return data
        if data and not diff.new:
            return Mismatch(diff.path, "the patch deletes this file, but not all of its lines")
        if diff.old and not diff.copied:
            files[diff.old] = None
        if diff.new:
            kept = bool(old and old.executable)
            files[diff.new] = File(data, kept if diff.executable is None else diff.executable)
    return files


def cut_off(diff: FileDiff, before: bytes, after: bytes | None) -> Mismatch | None:
    """For a diff whose text stops short, whether the files show that more was to come.

    `after` is None if the diff does not fit. A diff that ends properly is not held to its `index`
    line, which editing by hand leaves stale.
    """
    if not (diff.open_ended and diff.hunks):
        return None
    old_id, new_id = diff.blobs
    is_its_file = bool(new_id and diff.new) and (not diff.old or is_blob(before, old_id))
    if is_its_file and not (after is not None and is_blob(after, new_id)):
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


def _edited(diff: FileDiff, data: bytes) -> bytes | Mismatch:
    # What a hunk has written is None here, as no later hunk may match it.
    lines = lines_of(decode(data))
    unused: list[str | None] = list(lines)
    is_its_file, shift = is_blob(data, diff.blobs[0]), 0
    for number, hunk in enumerate(diff.hunks, 1):
        before, after = hunk.before, hunk.after
        stated = max((hunk.start or 0) - bool(before) + shift, 0)
        at = _place(hunk, unused, stated, is_its_file)
        if at is None:
            return cut_off(diff, data, None) or _explain(diff.path, number, hunk, lines)
        lines[at : at + len(before)] = after
        unused[at : at + len(before)] = [None] * len(after)
        shift += len(after) - len(before)
    result = encode("".join(lines))
    if not all(line.endswith("\n") for line in lines[:-1]):
        return Mismatch(diff.path, "the patch would join two lines, as one of them has no line end")
    return cut_off(diff, data, result) or result


def _place(hunk: Hunk, lines: list[str | None], stated: int, is_its_file: bool) -> int | None:
    """Where git puts a hunk, unless that is a guess."""
    before = hunk.before
    if not before:
        # Only the id of the whole file, or its end, bears out a line number.
        is_sure = stated == len(lines) or (is_its_file and stated < len(lines))
        return stated if is_sure else None if lines else 0
    size = len(before)
    fits_there = lines[stated : stated + size] == before
    found = [stated] if fits_there else places(lines, before)
    if not hunk.has_context:
        return found[0] if len(found) == 1 else None
    # Git ties a hunk to the file's end if no context follows, and to its start at line 1.
    if hunk.lines[-1][0] != " ":
        found = [at for at in found if at + size == len(lines)]
    if (hunk.start or 0) <= 1:
        found = [at for at in found if at == 0]
    return min(found, key=lambda at: (abs(at - stated), -at), default=None)


def _explain(path: str, number: int, hunk: Hunk, lines: list[str]) -> Mismatch:
    if not hunk.has_context and (not hunk.before or places(lines, hunk.before)):
        cause = (
            "has no context, and nothing else shows where it belongs. Make the diff with context, "
            "or let `enginekiln import` place it by its line number"
        )
        return Mismatch(path, cause, number)
    cause = "has too little context around it to be placed, or overlaps another hunk"
    return hunk_mismatch(path, number, hunk, lines) or Mismatch(path, cause, number)
