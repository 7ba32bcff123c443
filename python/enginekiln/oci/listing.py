"""What one layer holds. It is read and checked once, and its list is kept."""

import hashlib
import json
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from enginekiln.base.decompressing import DAMAGE, decompressed
from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.oci import blobs
from enginekiln.oci.image import Blob, Image

FILE, FOLDER, LINK, HARD_LINK, OTHER = "fdlho"
_KINDS = {tarfile.DIRTYPE: FOLDER, tarfile.SYMTYPE: LINK, tarfile.LNKTYPE: HARD_LINK}
_LIBC = re.compile(r"libc(\.so\.6|-2\.\d+\.so)")


class Item(NamedTuple):
    name: str  # With no slash at either end.
    kind: str
    mode: int
    owner: tuple[int, int]
    detail: str  # A link's target, or the version of a glibc.


class _Hashing:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.digest = stream, hashlib.sha256()
        self.size = self._given = 0

    def read(self, size: int) -> bytes:
        self.digest.update(data := self._stream.read(size))
        self.size += len(data)
        # umoci leaves the last block unfilled, which runtimes take and tarfile does not.
        data = data or bytes(-self._given % tarfile.BLOCKSIZE)
        self._given += len(data)
        return data


def members(layer: Blob, image: Image) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    try:
        with layer.path.open("rb") as raw, decompressed(raw, image.find_program) as stream:
            hashing, end = _Hashing(stream), 0
            if layer.diff_id == f"sha256:{hashing.digest.hexdigest()}":
                return  # No bytes at all, which tarfile takes for damage.
            with tarfile.open(fileobj=cast(IO[bytes], hashing), mode="r|", bufsize=1 << 16) as tar:
                for member in tar:
                    yield member, tar.extractfile(member) if member.isfile() else None
                    end = member.offset_data + member.size * member.isfile()
            while hashing.read(1 << 20):
                pass
            if end > hashing.size:
                raise EOFError("its last file is cut off")
    except DAMAGE as error:
        raise blobs.damaged(image.name, f"layer {layer.path.name[:12]}: {error}") from None
    if layer.diff_id != f"sha256:{hashing.digest.hexdigest()}":
        raise blobs.damaged(
            image.name, f"layer {layer.path.name[:12]} is not the one that it lists"
        )


def items_of(layer: Blob, image: Image) -> list[Item]:
    def write(path: Path) -> None:
        say(f"Reading layer {layer.path.name[:12]} of {image.name}")
        try:
            items = [
                _item(member, content, image.name) for member, content in members(layer, image)
            ]
        except DAMAGE as error:
            raise blobs.damaged(image.name, f"layer {layer.path.name[:12]}: {error}") from None
        path.write_text(json.dumps(items))

    name = f"items-{layer.path.name[:32]}-{blobs.hex_of(layer.diff_id)[:32]}.json"
    return [Item(*row) for row in json.loads(cached(blobs.cache_path(name), write).read_bytes())]


def _item(member: tarfile.TarInfo, content: IO[bytes] | None, image: str) -> Item:
    def inside(path: str, what: str) -> str:
        if (normal := posixpath.normpath(path.lstrip("/"))).partition("/")[0] == "..":
            raise InputError(
                f"a layer of {image} has {what}, which leaves the root. Use another image, or "
                "build it again without that."
            )
        return normal

    name, detail = inside(member.name, f"the path {member.name!r}"), member.linkname
    link = f"a link from {name!r} to {detail!r}"
    if member.issym():
        inside(posixpath.join(posixpath.dirname(name), detail), link)
    elif member.islnk():
        detail = inside(detail, link)
    elif content and _LIBC.fullmatch(posixpath.basename(name)):
        minors = re.findall(rb"\0GLIBC_2\.(\d+)(?=\0)", content.read())
        detail = f"2.{max(map(int, minors))}" if minors else ""
    kind = FILE if content else _KINDS.get(member.type, OTHER)
    return Item(name, kind, member.mode, (member.uid, member.gid), detail)
