"""Changes a folder of patches, keeping what people wrote in its `series`."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved, encode
from enginekiln.base.transaction import Writes, write_all
from enginekiln.patches.series import Patch, comments_out, entry_of, patch_names, read_series_if_any


def new_name(title: str, taken: Collection[str]) -> str:
    plain = unicodedata.normalize("NFKD", title).encode("ascii", "ignore").decode().lower()
    stem = re.sub(r"[^a-z0-9]+", "-", plain)[:60].strip("-") or "change"
    names = (f"{stem}{f'-{n}' if n > 1 else ''}.patch" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def with_header(header: str, edits: bytes) -> bytes:
    """A line that reads as the start of a diff is indented."""
    text = re.sub(r"^(?=--- |diff -|@@|Index: |Binary files |GIT binary)", " ", header, flags=re.M)
    return encode(text.rstrip() + "\n\n" if text.strip() else "") + edits


def append(folder: Path, earlier: list[Patch], name: str, data: bytes) -> None:
    """Add a patch that was made to follow the `earlier` ones."""
    # An editor or git takes no lock.
    if read_series_if_any(folder) != earlier or (folder / name).exists():
        raise InputError(f"{folder} changed while this command ran. Run it again.")
    files = {patch.name: (folder / patch.name).read_bytes() for patch in earlier}
    write_all(rewrite(folder, files | {name: data}))


def rewrite(folder: Path, patches: dict[str, bytes]) -> Writes:
    """What makes the folder hold exactly these patches, in this order."""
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
    """Comments above an entry move with it. Those at the top and at the end stay.

    A line that comments out an `unused` file outlives the entry below it.
    """
    blocks: dict[str, list[str]] = {}
    top: list[str] = []
    loose: list[str] = []
    lasting = 0  # How many of the loose lines lead up to such a line.
    for line in text.splitlines():
        name = entry_of(line, "series")
        if name and not blocks:
            top, loose, lasting = loose, [], 0
        if name in names:
            blocks[name], loose, lasting = [*loose, line], [], 0
        elif name:
            blocks[name], loose = [], loose[:lasting]
        else:
            loose.append(line)
            if any(comments_out(line, file) for file in unused):
                lasting = len(loose)
    if not blocks:
        top, loose = loose, []
    lines = top + [line for name in names for line in blocks.get(name, [name])] + loose
    return "".join(line + ("\r\n" if "\r\n" in text else "\n") for line in lines)
