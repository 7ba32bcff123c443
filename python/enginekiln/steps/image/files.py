"""Packs the files that a lane or a recipe declares for its image."""

import json
import posixpath
from collections.abc import Sequence
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.fetch.origins.image import open_filesystem
from enginekiln.lanes.target import Target
from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.listing import FOLDER
from enginekiln.steps.image import system
from enginekiln.steps.image.layer import Entry, LayerFiles, LayerKind, folders_of, write_layer_set
from enginekiln.wheels.archive import Member


def pack_files(
    *, listing: Path, contents: Sequence[Path], base: str = "", target: Target, out: Path
) -> None:
    """Write one layer. `listing` has each file's path, mode, link, owner and index in `contents`.

    The folders that lie beneath keep their modes, and the links among them are followed.
    """
    lower = open_filesystem(base, target.cpu) if base else None
    files: LayerFiles = {}
    for path, mode, link, owner, index in json.loads(listing.read_bytes()):
        content = None if index is None else Member.compress("", contents[index].read_bytes())
        if content or link:
            folder, name = posixpath.split(path)
            real = posixpath.join(_real(lower, folder), name)
        else:
            real = _real(lower, path)
        files[real] = Entry(mode, content, link, owner)
    for path in folders_of(files):
        if lower and lower.is_file(path):
            raise InputError(f"/{path} is a file in {lower.image.name}, so it cannot hold others.")
    write_layer_set(out, {LayerKind.FILES: files}, folder_at=lambda path: _folder_at(lower, path))


def _real(lower: Filesystem | None, folder: str) -> str:
    """Resolve the links in a folder's path. A folder in our layer would replace them."""
    if lower:
        return lower.real(folder)
    for link, target in system.FOLDER_LINKS.items():
        if f"{folder}/".startswith(f"/{link}/"):
            return target.lstrip("/") + folder.removeprefix(f"/{link}")
    return folder.lstrip("/")


def _folder_at(lower: Filesystem | None, path: str) -> Entry:
    if path in system.HOME_FOLDERS or (not lower and path in system.TEMPORARY_FOLDERS):
        return system.WORLD_WRITABLE
    node = lower and lower.node(path)
    return (
        Entry(node.item.mode, owner=node.item.owner)
        if node and node.item.kind == FOLDER
        else Entry()
    )
