"""Writes layers, and the folders in which a step hands them on.

A layer is a row of gzip members. A zip member is one but for its frame, so the gigabytes of a
runtime are never compressed again.
"""

import hashlib
import json
import posixpath
import struct
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.derived import sha256_of
from enginekiln.fetch.pin import Pin
from enginekiln.wheels.archive import Member, write_archive
from enginekiln.wheels.wheel import Wheel

# Not the first day of 1980, which some time zones would move to before any zip file's.
TIME, TIME_AS_TEXT = 315_619_200, "1980-01-02T00:00:00Z"
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
_INDEX = "part.json"


class Entry(NamedTuple):
    """A folder, unless it has content or a link."""

    mode: int = 0o755
    content: Member | None = None
    link: str = ""
    owner: Sequence[int] = (0, 0)

    @classmethod
    def of(cls, member: Member) -> "Entry":
        return cls(0o755 if member.executable else 0o644, member)

    @classmethod
    def file(cls, data: bytes, executable: bool = False) -> "Entry":
        return cls.of(Member.compress("", data, executable))

    @classmethod
    def link_to(cls, target: str) -> "Entry":
        return cls(0o777, link=target)


LayerFiles = dict[str, Entry]  # By paths with no slash at either end.


class LayerKind(IntEnum):
    """An image's layers, from those that change least."""

    SYSTEM = auto()
    PYTHON = auto()
    CUDA = auto()
    TORCH = auto()
    RUNTIME = auto()
    BASE = auto()
    COMPILED = auto()
    PATCHED = auto()


class Layer(NamedTuple):
    stage: LayerKind
    package: str
    path: Path
    diff_id: str


class LayerSet(NamedTuple):
    """Some layers, and what an SBOM says of them."""

    layers: list[Layer]
    pins: list[Pin]
    built: dict[Path, str]  # The metadata of each of our wheels, as a wheel; and its hash.

    @classmethod
    def read(cls, folder: Path) -> "LayerSet":
        layers, pins, built = json.loads((folder / _INDEX).read_bytes())
        return cls(
            [
                Layer(LayerKind(stage), package, folder / name, diff)
                for stage, package, name, diff in layers
            ],
            [Pin(*pin) for pin in pins],
            {folder / name: sha256 for name, sha256 in built.items()},
        )


def write_layer_set(
    folder: Path,
    layers: Mapping[LayerKind, LayerFiles],
    package: str = "",
    pins: Iterable[Pin] = (),
    built: Iterable[Wheel] = (),
    folder_at: Callable[[str], Entry] = lambda _path: Entry(),
) -> None:
    """`folder_at` describes the folders that the files only imply."""
    folder.mkdir(parents=True, exist_ok=True)
    written = [
        (
            stage,
            package,
            *_write_layer({p: folder_at(p) for p in folders_of(files)} | files, folder),
        )
        for stage, files in layers.items()
        if files
    ]
    hashes = {}
    for wheel in built:
        described = (name for name in wheel.names if name.startswith(f"{wheel.dist_info}/"))
        write_archive(folder / wheel.path.name, map(wheel.member, described))
        hashes[wheel.path.name] = sha256_of(wheel.path)
    (folder / _INDEX).write_text(json.dumps([written, list(pins), hashes]))


def folders_of(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        folder = path.rpartition("/")[0]
        while folder and folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found


def whiteouts(gone: Iterable[str], staying: Iterable[str]) -> LayerFiles:
    """A folder goes with its last file, as Python would import an empty one."""
    if not (gone := set(gone) - (staying := set(staying))):
        return {}
    needed, hidden = folders_of(staying) | {""}, {}
    for path in gone - needed:
        folder, name = posixpath.split(path)
        while folder not in needed and folder not in staying:
            folder, name = posixpath.split(folder)
        if folder in needed:  # Otherwise a file has taken its place.
            hidden[posixpath.join(folder, f".wh.{name}")] = Entry.file(b"")
    return hidden


def _write_layer(files: LayerFiles, folder: Path) -> tuple[str, str]:
    """Gives its name, which is its hash, and the digest of its tar file."""
    packed, unpacked = hashlib.sha256(), hashlib.sha256()
    with (folder / "layer").open("wb", buffering=1 << 20) as out:
        for member in _tar_pieces(files):
            unpacked.update(data := member.unpacked())
            deflated = member if member.method else Member.compress("", data)
            ending = struct.pack("<2I", member.crc, member.size & 0xFFFFFFFF)
            for chunk in (_GZIP_HEADER, *deflated.chunks(1 << 24), ending):
                packed.update(chunk)
                out.write(chunk)
    (folder / "layer").replace(folder / packed.hexdigest())
    return packed.hexdigest(), f"sha256:{unpacked.hexdigest()}"


def _tar_pieces(files: LayerFiles) -> Iterator[Member]:
    between = b""
    for path, entry in sorted(files.items(), key=lambda item: item[0].split("/")):
        header = tarfile.TarInfo(path)
        header.mode, header.mtime, (header.uid, header.gid) = entry.mode, TIME, entry.owner
        if entry.content:
            header.size = entry.content.size
        else:
            header.type = tarfile.SYMTYPE if entry.link else tarfile.DIRTYPE
            header.linkname = entry.link
        between += header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if entry.content and header.size:
            yield from (Member.compress("", between, level=1), entry.content)
            between = bytes(-header.size % tarfile.BLOCKSIZE)
    yield Member.compress("", between + bytes(2 * tarfile.BLOCKSIZE), level=1)
