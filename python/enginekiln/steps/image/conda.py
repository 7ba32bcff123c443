"""Installs conda packages into a layer, as conda would install them at a given prefix."""

import bz2
import json
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from enginekiln.base.decompressing import open_tar
from enginekiln.base.errors import InputError
from enginekiln.base.text import encode
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.toolchains import find_program
from enginekiln.steps.image.layer import Entry, LayerFiles, LayerKind, write_layer_set
from enginekiln.wheels.licenses import Licenses

# Maps a member of a package to its path in the image, or to None to skip it.
Place = Callable[[str], str | None]


class Installed(NamedTuple):
    files: LayerFiles
    pins: list[Pin]
    licenses: dict[str, Licenses]  # By the packages' file names.

    def write(self, kind: LayerKind, out: Path, offered: str = "") -> None:
        """Write the layer. The first group of `offered` is a path to link into the system."""
        found = (re.fullmatch(offered, path) for path in self.files)
        paths = {match[1] for match in found if match}
        layers = {kind: self.files}
        write_layer_set(out, layers, pins=self.pins, licenses=self.licenses, offered=paths)


def install(archives: Mapping[Pin, Path], prefix: str, place: Place) -> Installed:
    """Read the packages' files, and what each says about its licence."""
    pins = sorted(archives, key=lambda pin: pin.name)
    with ThreadPoolExecutor(2) as pool:
        each = list(pool.map(lambda pin: _read(pin, archives[pin], prefix, place), pins))
    files = {path: entry for own, _ in each for path, entry in own.items()}
    return Installed(
        files, pins, {pin.file: found for pin, (_, found) in zip(pins, each, strict=True)}
    )


def members(path: Path, part: str) -> Iterator[tuple[str, tarfile.TarInfo, IO[bytes] | None]]:
    """Yield the name, header and content of each member of a package's `info` or `pkg` part."""
    for raw in _tar_streams(path, part):
        with open_tar(raw, find_program) as tar:
            for member in tar:
                if (name := posixpath.normpath(member.name)).startswith("info/") == (
                    part == "info"
                ):
                    yield name, member, tar.extractfile(member) if member.isfile() else None


def _tar_streams(path: Path, part: str) -> Iterator[IO[bytes]]:
    if path.name.endswith(".tar.bz2"):  # The older format has both parts in one file.
        with bz2.open(path) as stream:
            yield cast(IO[bytes], stream)
        return
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.startswith(f"{part}-")):
            with archive.open(name) as stream:
                yield stream


def _read(pin: Pin, path: Path, prefix: str, place: Place) -> tuple[LayerFiles, Licenses]:
    info: dict[str, Any] = {
        name: json.load(content)
        for name, _, content in members(path, "info")
        if content and name in ("info/index.json", "info/paths.json")
    }
    if info["info/index.json"].get("noarch") == "python":
        raise InputError(
            f"the system packages include {pin.name}, which is a Python package. Remove it or the "
            "one that needs it, and add that with `enginekiln pin LANE LANE --with NAME`."
        )
    listed = {item["_path"]: item for item in info["info/paths.json"]["paths"]}
    files: LayerFiles = {}
    for name, member, content in members(path, "pkg"):
        if name not in listed or not (target := place(name)):
            continue
        if content:
            data = _relocated(content.read(), listed[name], encode(f"/{prefix}"))
            files[target] = Entry.file(data, bool(member.mode & 0o100))
        elif member.issym():
            files[target] = Entry.link_to(member.linkname)
        elif member.islnk():
            files[target] = files[str(place(posixpath.normpath(member.linkname)))]
    declared = info["info/index.json"].get("license")
    return files, (declared,) if declared else ()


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
