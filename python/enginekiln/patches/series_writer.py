"""Writes patches into a series' folder, and keeps the comments in its `series` file."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from enginekiln.base.text import decode_saved, encode
from enginekiln.base.transaction import Writes
from enginekiln.patches.series import comments_out, entry_of, patch_names


def new_name(title: str, taken: Collection[str]) -> str:
    """Make a patch's file name from its title, avoiding the names that are taken."""
    plain = unicodedata.normalize("NFKD", title).encode("ascii", "ignore").decode().lower()
    stem = re.sub(r"[^a-z0-9]+", "-", plain)[:60].strip("-") or "change"
    names = (f"{stem}{f'-{n}' if n > 1 else ''}.patch" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def with_header(header: str, edits: bytes) -> bytes:
    """Put a description above a diff. A line of it that looks like a diff is indented."""
    text = re.sub(r"^(?=--- |diff -|@@|Index: |Binary files |GIT binary)", " ", header, flags=re.M)
    return encode(text.rstrip() + "\n\n" if text.strip() else "") + edits


def rewrite(folder: Path, patches: dict[str, bytes]) -> Writes:
    """Return the writes that make the folder hold exactly these patches, in this order."""
    old = patch_names(folder, str(folder)) if folder.exists() else []
    writes: Writes = {folder / name: None for name in old if name not in patches}
    for name, data in patches.items():
        if name not in old or (folder / name).read_bytes() != data:
            writes[folder / name] = data
    if list(patches) != old:
        series = folder / "series"
        text = decode_saved(series.read_bytes(), series) if series.exists() else ""
        unused = [path.name for path in folder.glob("*") if path.name not in old]
        writes[series] = encode(_reordered(text, list(patches), unused))
    return writes


def _reordered(text: str, names: list[str], unused: list[str]) -> str:
    """Rewrite a `series` file to list these names.

    A comment moves with the entry below it, and comments at the top and the end stay in place. A
    comment that disables an `unused` file stays even if the entry below it is removed.
    """
    blocks: dict[str, list[str]] = {}
    top: list[str] = []
    comments: list[str] = []
    protected = 0  # How many of the pending comments must stay if the next entry is removed.
    for line in text.splitlines():
        name = entry_of(line, "series")
        if name and not blocks:
            top, comments, protected = comments, [], 0
        if name in names:
            blocks[name], comments, protected = [*comments, line], [], 0
        elif name:
            blocks[name], comments = [], comments[:protected]
        else:
            comments.append(line)
            if any(comments_out(line, file) for file in unused):
                protected = len(comments)
    if not blocks:
        top, comments = comments, []
    lines = top + [line for name in names for line in blocks.get(name, [name])] + comments
    return "".join(line + ("\r\n" if "\r\n" in text else "\n") for line in lines)
