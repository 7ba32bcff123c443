"""Writes an image's layers, in sets that one build step passes to the next as a folder.

A layer is a tar file, written as a series of gzip members. A gzip member holds the same deflate
stream as a zip member, so the gigabytes in a runtime's wheels are never compressed again.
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
from enginekiln.wheels.licenses import Licenses
from enginekiln.wheels.wheel import Wheel

# The date of every file. Zip cannot store a date before 1980, which January 1 is in some zones.
TIME, TIME_AS_TEXT = 315_619_200, "1980-01-02T00:00:00Z"
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
_INDEX = "layers.json"


class Entry(NamedTuple):
    """A file (with `content`), a symbolic link (with `link`) or else a folder in a layer."""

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
    """The kinds of layer, from the bottom of an image, which changes least, to its top."""

    SYSTEM = auto()
    PYTHON = auto()
    TOOLS = auto()
    CUDA = auto()
    TORCH = auto()
    RUNTIME = auto()
    PACKAGES = auto()
    LINKS = auto()
    BASE = auto()
    COMPILED = auto()
    PATCHED = auto()
    FILES = auto()


class Layer(NamedTuple):
    kind: LayerKind
    package: str
    path: Path
    diff_id: str  # The digest of the uncompressed tar file.


# For Python files such as `vllm/engine.py`, the folder on `sys.path` that each must come from.
# None stands for a file that was removed, and must come from nowhere.
Sources = Mapping[str, str | None]


class ImportChanges(NamedTuple):
    """What a layer changes for the Python of a base image that reads the folder `site`."""

    site: str
    sources: Sources


class LayerSet(NamedTuple):
    """The layers that one step wrote, and the packages in them, for the SBOM."""

    layers: list[Layer]
    pins: list[Pin]
    built: dict[Path, str]  # For each wheel that we built: a copy of its dist-info, and its hash.
    changes: ImportChanges | None
    licenses: dict[str, Licenses]  # Of the packages that we do not build, by their files' names.
    offered: list[str]  # Programs and libraries, to be linked into the system's folders.

    @classmethod
    def read(cls, folder: Path) -> "LayerSet":
        index = json.loads((folder / _INDEX).read_bytes())
        layers = [
            Layer(LayerKind[x["kind"]], index["package"], folder / x["file"], x["diff_id"])
            for x in index["layers"]
        ]
        built = {folder / name: sha256 for name, sha256 in index["built"].items()}
        changes = ImportChanges(*index["changes"]) if index["changes"] else None
        licenses = {file: tuple(names) for file, names in index["licenses"].items()}
        pins = [Pin(**pin) for pin in index["pins"]]
        return cls(layers, pins, built, changes, licenses, index["offered"])


def write_layer_set(
    folder: Path,
    layers: Mapping[LayerKind, LayerFiles],
    package: str = "",
    pins: Iterable[Pin] = (),
    built: Iterable[Wheel] = (),
    folder_at: Callable[[str], Entry] = lambda _path: Entry(),
    changes: ImportChanges | None = None,
    licenses: Mapping[str, Licenses] | None = None,
    offered: Iterable[str] = (),
) -> None:
    """Write the layers that have any files into a folder, for `LayerSet.read`.

    `folder_at` gives the mode and owner of each parent folder that the files do not list.
    """
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for kind, files in layers.items():
        if files:
            implied = {path: folder_at(path) for path in folders_of(files)}
            name, diff_id = _write_layer(implied | files, folder)
            written.append({"kind": kind.name, "file": name, "diff_id": diff_id})
    hashes = {}
    for wheel in built:
        metadata = (name for name in wheel.names if name.startswith(f"{wheel.dist_info}/"))
        write_archive(folder / wheel.path.name, map(wheel.member, metadata))
        hashes[wheel.path.name] = sha256_of(wheel.path)
    index = {"package": package, "layers": written, "pins": [pin.fields() for pin in pins]}
    more = {"built": hashes, "changes": changes, "licenses": licenses or {}}
    (folder / _INDEX).write_text(json.dumps({**index, **more, "offered": sorted(offered)}))


def folders_of(paths: Iterable[str]) -> set[str]:
    """Return all parent folders of the paths."""
    found: set[str] = set()
    for path in paths:
        folder = path.rpartition("/")[0]
        while folder and folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found


def whiteouts(gone: Iterable[str], staying: Iterable[str]) -> LayerFiles:
    """Return the entries that hide the `gone` files of lower layers.

    A folder is hidden with its last file, because Python would import an empty folder as a package.
    """
    if not (gone := set(gone) - (staying := set(staying))):
        return {}
    needed, hidden = folders_of(staying) | {""}, {}
    for path in gone - needed:
        folder, name = posixpath.split(path)
        while folder not in needed and folder not in staying:
            folder, name = posixpath.split(folder)
        if folder in needed:  # Otherwise a file has replaced the folder, which hides its content.
            hidden[posixpath.join(folder, f".wh.{name}")] = Entry.file(b"")
    return hidden


def _write_layer(files: LayerFiles, folder: Path) -> tuple[str, str]:
    """Write one layer. Return its file name, which is its hash, and its diff id."""
    packed, unpacked = hashlib.sha256(), hashlib.sha256()
    with (folder / "layer").open("wb", buffering=1 << 20) as out:
        for member in _tar_pieces(files):
            unpacked.update(data := member.unpacked())
            deflated = member if member.method else Member.compress("", data)
            trailer = struct.pack("<2I", member.crc, member.size & 0xFFFFFFFF)
            for chunk in (_GZIP_HEADER, *deflated.chunks(1 << 24), trailer):
                packed.update(chunk)
                out.write(chunk)
    (folder / "layer").replace(folder / packed.hexdigest())
    return packed.hexdigest(), f"sha256:{unpacked.hexdigest()}"


def _tar_pieces(files: LayerFiles) -> Iterator[Member]:
    """Yield a tar file in compressed pieces: each file's content, and the headers between."""
    framing = b""
    for path in sorted(files, key=lambda path: path.split("/")):
        entry, header = files[path], tarfile.TarInfo(path)
        header.mode, header.mtime, (header.uid, header.gid) = entry.mode, TIME, entry.owner
        if entry.content:
            header.size = entry.content.size
        else:
            header.type = tarfile.SYMTYPE if entry.link else tarfile.DIRTYPE
            header.linkname = entry.link
        framing += header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if entry.content and header.size:
            yield from (Member.compress("", framing, level=1), entry.content)
            framing = bytes(-header.size % tarfile.BLOCKSIZE)
    yield Member.compress("", framing + bytes(2 * tarfile.BLOCKSIZE), level=1)
