"""Installs a conda package into a layer, as conda would install it at a given prefix."""

import json
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from enginekiln.base.decompressing import open_tar
from enginekiln.base.text import encode
from enginekiln.fetch.toolchains import find_program
from enginekiln.steps.image.layer import Entry, LayerFiles


def _tar_streams(path: Path) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        # `info-` comes before `pkg-`, and says which files name the prefix.
        for name in sorted(name for name in archive.namelist() if name.endswith(".tar.zst")):
            with archive.open(name) as stream:
                yield stream


def files_of(path: Path, prefix: str, place: Callable[[str], str | None]) -> LayerFiles:
    """Read a .conda file. `place` maps a member to its path in the image, or to None to skip it."""
    files: LayerFiles = {}
    metadata = {}
    for raw in _tar_streams(path):
        with open_tar(raw, find_program) as tar:
            for member in tar:
                name = posixpath.normpath(member.name)
                content = tar.extractfile(member) if member.isfile() else None
                if content and name == "info/paths.json":
                    metadata = {item["_path"]: item for item in json.load(content)["paths"]}
                elif name not in metadata or not (target := place(name)):
                    continue
                elif content:
                    data = _relocated(content.read(), metadata[name], encode(f"/{prefix}"))
                    files[target] = Entry.file(data, bool(member.mode & 0o100))
                elif member.issym():
                    files[target] = Entry.link_to(member.linkname)
                elif member.islnk():
                    files[target] = files[str(place(member.linkname))]
    return files


def _relocated(data: bytes, item: dict[str, str], prefix: bytes) -> bytes:
    """Replace the build-time prefix in a file with the prefix that it has in the image."""
    if not (placeholder := encode(item.get("prefix_placeholder", ""))):
        return data
    if item["file_mode"] == "text":
        return data.replace(placeholder, prefix)
    # In a binary, each C string is padded to its old length.
    return re.sub(
        re.escape(placeholder) + rb"[^\0]*",
        lambda text: text[0].replace(placeholder, prefix).ljust(len(text[0]), b"\0"),
        data,
    )
