"""Reads the members of an image's layer, and caches the list of them."""

import hashlib
import json
import posixpath
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from enginekiln.base.decompressing import DAMAGE_ERRORS, decompressed
from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.base.text import decode
from enginekiln.oci import blobs
from enginekiln.oci.image import Blob, Image

FILE, FOLDER, LINK, HARD_LINK, OTHER = "fdlho"
_KINDS = {tarfile.DIRTYPE: FOLDER, tarfile.SYMTYPE: LINK, tarfile.LNKTYPE: HARD_LINK}
_LIBC = re.compile(r"libc(\.so\.6|-2\.\d+\.so)")
# The files that say what is installed or imported. torch's checkpoints end in .pth too.
_KEPT_WHOLE = re.compile(
    r".*(-packages/[^/]+\.pth|/pyvenv\.cfg|-info/(top_level|entry_points)\.txt)"
    r"|.*\.dist-info/(RECORD|direct_url\.json)|etc/(passwd|group)"
    r"|var/lib/(dpkg/info/[^/]+\.list|apt/extended_states)"
)
_CHUNK_BYTES, _SCRIPT_BYTES = 1 << 23, 1 << 16


class Item(NamedTuple):
    """A member of a layer's tar file, without its content."""

    name: str  # Its path, with no slash at either end.
    kind: str  # FILE, FOLDER, LINK, HARD_LINK or OTHER.
    mode: int
    owner: tuple[int, int]
    # A link's target. For libc.so.6, its glibc version. For a file that says what is installed or
    # imported, its text: of METADATA only the requirements, and of a script only the `#!` line and
    # those that set PYTHONPATH.
    detail: str
    size: int = 0
    sha256: str = ""  # Of a file's content.


class _HashingReader:
    """Hashes and counts the bytes that are read from a stream."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._hash = stream, hashlib.sha256()
        self.size = self._returned = 0

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def read(self, size: int) -> bytes:
        self._hash.update(data := self._stream.read(size))
        self.size += len(data)
        # umoci does not pad the last block. Container runtimes accept that, and tarfile does not.
        data = data or bytes(-self._returned % tarfile.BLOCKSIZE)
        self._returned += len(data)
        return data


@contextmanager
def _reporting_damage(layer: Blob, image: Image) -> Iterator[None]:
    try:
        yield
    except DAMAGE_ERRORS as error:
        raise blobs.damaged(image.name, f"layer {layer.path.name[:12]}: {error}") from None


def members(layer: Blob, image: Image) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Yield each member of a layer with its content, and then check the layer's digest."""
    with (
        _reporting_damage(layer, image),
        layer.path.open("rb") as raw,
        decompressed(raw, image.find_program) as stream,
    ):
        reader, end = _HashingReader(stream), 0
        if layer.diff_id == reader.digest:
            return  # The layer has no bytes at all, which tarfile takes for damage.
        with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r|", bufsize=1 << 16) as tar:
            for member in tar:
                yield member, tar.extractfile(member) if member.isfile() else None
                end = member.offset_data + member.size * member.isfile()
        while reader.read(1 << 20):
            pass
        if end > reader.size:
            raise EOFError("its last file is cut off")
    if layer.diff_id != reader.digest:
        cause = f"layer {layer.path.name[:12]} is not the one that it lists"
        raise blobs.damaged(image.name, cause)


def items_of(layer: Blob, image: Image) -> list[Item]:
    """List a layer's members. Only the first call reads and verifies the layer."""

    def write(path: Path) -> None:
        say(f"Reading layer {layer.path.name[:12]} of {image.name}")
        with _reporting_damage(layer, image):
            items = [_item(*entry, image.name) for entry in members(layer, image)]
        path.write_text(json.dumps(items))

    name = f"listing-{layer.path.name[:32]}-{blobs.hex_of(layer.diff_id)[:32]}.json"
    return [Item(*row) for row in json.loads(cached(blobs.cache_path(name), write).read_bytes())]


def _item(member: tarfile.TarInfo, content: IO[bytes] | None, image: str) -> Item:
    def checked_path(path: str, what: str) -> str:
        if (normal := posixpath.normpath(path.lstrip("/"))).partition("/")[0] == "..":
            raise InputError(
                f"a layer of {image} has {what}, which leaves the root. Use another image, or "
                "build it again without that."
            )
        return normal

    name, detail = checked_path(member.name, f"the path {member.name!r}"), member.linkname
    link = f"a link from {name!r} to {detail!r}"
    if member.issym():
        checked_path(posixpath.join(posixpath.dirname(name), detail), link)
    elif member.islnk():
        detail = checked_path(detail, link)
    owner = (member.uid, member.gid)
    if not content:
        return Item(name, _KINDS.get(member.type, OTHER), member.mode, owner, detail)
    digest = hashlib.sha256(start := content.read(_CHUNK_BYTES))
    while chunk := content.read(_CHUNK_BYTES):
        digest.update(chunk)
    detail = _kept_text(name, member.mode, start)
    return Item(name, FILE, member.mode, owner, detail, member.size, digest.hexdigest())


def _kept_text(name: str, mode: int, start: bytes) -> str:
    """Return a file's `detail`, given the first chunk of its content."""
    if _LIBC.fullmatch(posixpath.basename(name)):
        minors = re.findall(rb"\0GLIBC_2\.(\d+)(?=\0)", start)
        return f"2.{max(map(int, minors))}" if minors else ""
    if _KEPT_WHOLE.fullmatch(name):
        return decode(start)
    if name.endswith(".dist-info/METADATA"):
        headers = start.replace(b"\r\n", b"\n").partition(b"\n\n")[0]
        return decode(b"\n".join(re.findall(rb"(?m)^Requires-Dist: *(.*)", headers)))
    if mode & 0o111 or name.endswith(".sh"):
        return decode(
            b"\n".join(re.findall(rb"(?m)\A#!.*|^.*PYTHONPATH=.*", start[:_SCRIPT_BYTES]))
        )
    return ""
