"""Reads and writes zip archives, and copies members between them without recompressing.

Python's zipfile cannot copy a compressed member. It also takes five times as long to read an
archive's directory, and each edit of a patch reads five directories.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import deflate

from enginekiln.base import atomic
from enginekiln.base.errors import InputError

# The largest real wheel has 6,620 members, and one member of 1.1 GB. These limits also
# keep our output within plain zip, without the zip64 extensions.
MAX_MEMBERS = 60_000
MAX_ARCHIVE_BYTES = 3 << 30
MAX_MEMBER_BYTES = 3 << 30
MAX_UNPACKED_BYTES = 8 << 30
_MAX_DIRECTORY_BYTES = 32 << 20

# The zip format's records: a member's header, its entry in the central directory (whole, and with
# the fields that we do not read skipped), and the end of the archive.
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CENTRAL_READ = struct.Struct("<4s6xH4x3I3H4x2I")
_END = struct.Struct("<4s4H2IH")
_UTF8_NAMES, _MADE_ON_UNIX, _ZIP_2_0, _JANUARY_1980 = 0x800, 0x300, 20, 0x21
_STORED, _DEFLATED = 0, 8
_IN_ZIP64_FIELD = 0xFFFFFFFF
_CHUNK = 1 << 20


class Span(NamedTuple):
    """A range of bytes in an open file."""

    descriptor: int
    offset: int
    size: int


class _Entry(NamedTuple):
    """What the central directory says about a member."""

    executable: bool
    method: int
    crc: int
    size: int
    packed_size: int
    offset: int


class Member(NamedTuple):
    """A file in a zip archive, in its compressed form."""

    name: str
    executable: bool
    method: int
    crc: int
    size: int
    packed: bytes | bytearray | Span

    @classmethod
    def compress(
        cls, name: str, data: bytes | bytearray, executable: bool = False, level: int = 6
    ) -> "Member":
        # The pinned libdeflate gives the same bytes everywhere, unlike the host's zlib.
        packed = deflate.deflate_compress(data, level) if data else b""
        method = _DEFLATED if data else _STORED
        return cls(name, executable, method, deflate.crc32(data), len(data), packed)

    @property
    def packed_size(self) -> int:
        return self.packed.size if isinstance(self.packed, Span) else len(self.packed)

    def chunks(self, size: int = _CHUNK) -> Iterator[bytes | bytearray]:
        """Yield the compressed bytes."""
        if not isinstance(self.packed, Span):
            yield self.packed
            return
        span = self.packed
        for done in range(0, span.size, size):
            yield os.pread(span.descriptor, min(size, span.size - done), span.offset + done)

    def unpacked(self) -> bytearray:
        """Decompress the member, and verify its checksum."""
        packed = b"".join(self.chunks(1 << 30))
        try:
            if self.method == _STORED or not self.size:
                data = bytearray(packed[: self.size])
            else:
                data = deflate.deflate_decompress(packed, self.size)
        except deflate.DeflateError:
            raise InputError(f"{self.name} does not unpack") from None
        if len(data) != self.size or deflate.crc32(data) != self.crc:
            raise InputError(f"{self.name} fails its checksum")
        return data

    def is_copy_of(self, other: "Member") -> bool:
        """Say whether both members have the same name, mode and compressed bytes."""
        if self._replace(packed=other.packed) != other or self.packed_size != other.packed_size:
            return False
        return all(a == b for a, b in zip(self.chunks(), other.chunks(), strict=True))


def check_limits(source: object, members: int = 0, largest: int = 0, total: int = 0) -> None:
    """Refuse an archive that is too large to be a real wheel or sdist."""
    for value, limit, what in (
        (members, MAX_MEMBERS, "members"),
        (largest, MAX_MEMBER_BYTES, "bytes in one member"),
        (total, MAX_UNPACKED_BYTES, "bytes when unpacked"),
    ):
        if value > limit:
            raise InputError(
                f"{source} is over the limit of {limit:,} {what}. Check that it is the right file."
            )


def check_name(source: object, name: str) -> None:
    """Refuse a member's name that could lead outside the folder it is unpacked in."""
    path = f"/{name}/"
    if "//" in path or "/./" in path or "/../" in path or "\\" in path or "\0" in path:
        raise InputError(f"{source} has a member outside its tree: {name!r}. Do not use it.")


class Archive:
    """An open zip file. A damaged, unsafe or oversized one is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        self._size = os.fstat(self._file.fileno()).st_size
        try:
            self._entries = self._read_directory()
        except (struct.error, ValueError, StopIteration):
            self._file.close()
            raise self._damaged("its directory is malformed") from None
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def is_executable(self, name: str) -> bool:
        return self._entries[name].executable

    def member(self, name: str) -> Member:
        entry = self._entries[name]
        header = os.pread(self._file.fileno(), _LOCAL.size, min(entry.offset, self._size))
        if len(header) < _LOCAL.size or not header.startswith(b"PK\3\4"):
            raise self._damaged(f"{name} has no header")
        *_, name_size, extra_size = _LOCAL.unpack(header)
        start = entry.offset + _LOCAL.size + name_size + extra_size
        if start + entry.packed_size > self._size:
            raise self._damaged(f"{name} is cut off")
        packed = Span(self._file.fileno(), start, entry.packed_size)
        return Member(name, entry.executable, entry.method, entry.crc, entry.size, packed)

    def read(self, name: str) -> bytearray:
        if name not in self:
            raise self._damaged(f"it has no {name}")
        member = self.member(name)
        try:
            return member.unpacked()
        except InputError as error:
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> InputError:
        return InputError(f"{self.path} is damaged: {cause}. Download or build it again.")

    def _read_directory(self) -> dict[str, _Entry]:
        listing, count = self._listing()
        entries: dict[str, _Entry] = {}
        at = 0
        for _ in range(count):
            name, entry, at = _read_entry(listing, at)
            if name.endswith("/"):
                continue
            check_name(self.path, name)
            if name in entries:
                raise self._damaged(f"it holds {name} twice")
            if entry.method not in (_STORED, _DEFLATED):
                raise self._damaged(f"{name} is not compressed with deflate")
            entries[name] = entry
        if at != len(listing):
            raise self._damaged("its directory has more members than it says")
        sizes = [entry.size for entry in entries.values()]
        check_limits(self.path, count, max(sizes, default=0), sum(sizes))
        return entries

    def _listing(self) -> tuple[bytes, int]:
        """Return the bytes of the central directory, and its number of entries."""
        if self._size > MAX_ARCHIVE_BYTES:
            raise InputError(f"{self.path} is over the limit of {MAX_ARCHIVE_BYTES:,} bytes.")
        self._file.seek(max(self._size - (1 << 16) - _END.size, 0))
        tail = self._file.read()
        at = tail.rfind(b"PK\5\6")
        if at < 0 or len(tail) - at < _END.size:
            raise self._damaged("it is cut off, or not a zip file")
        *_, count, size, offset, _comment_size = _END.unpack_from(tail, at)
        zip64 = tail.rfind(b"PK\6\6", max(at - 76, 0), at)
        if zip64 >= 0:
            count, size, offset = struct.unpack_from("<3Q", tail, zip64 + 32)
        check_limits(self.path, count)
        if size > _MAX_DIRECTORY_BYTES or offset + size > self._size:
            raise self._damaged("its directory is misplaced or too large")
        return os.pread(self._file.fileno(), size, offset), count


def _read_entry(listing: bytes, at: int) -> tuple[str, _Entry, int]:
    """Parse the directory entry at an offset. Return its name, itself, and the next offset."""
    magic, method, crc, packed_size, size, *rest = _CENTRAL_READ.unpack_from(listing, at)
    name_size, extra_size, comment_size, attributes, offset = rest
    if magic != b"PK\1\2":
        raise ValueError
    extra = at + _CENTRAL.size + name_size
    name = listing[at + _CENTRAL.size : extra].decode()
    if _IN_ZIP64_FIELD in (narrow := (size, packed_size, offset)):
        wide = _zip64_values(listing[extra : extra + extra_size])
        size, packed_size, offset = (next(wide) if n == _IN_ZIP64_FIELD else n for n in narrow)
    entry = _Entry(bool(attributes >> 16 & 0o100), method, crc, size, packed_size, offset)
    return name, entry, extra + extra_size + comment_size


def _zip64_values(extra: bytes) -> Iterator[int]:
    kind, size = struct.unpack_from("<2H", extra)
    while kind != 1:
        extra = extra[4 + size :]
        kind, size = struct.unpack_from("<2H", extra)
    return iter(struct.unpack_from(f"<{size // 8}Q", extra, 4))


def write_archive(path: Path, members: Iterable[Member]) -> None:
    """Write members in the order given, with fixed dates, so that the bytes are reproducible."""
    with atomic.replacing(path) as scratch, scratch.open("wb", buffering=1 << 20) as out:
        directory = [_write_member(out, member, path) for member in members]
        check_limits(path, len(directory))
        start, listing = out.tell(), b"".join(directory)
        count = len(directory)
        out.write(listing + _END.pack(b"PK\5\6", 0, 0, count, count, len(listing), start, 0))


def write_files(path: Path, files: Mapping[str, bytes]) -> None:
    """Write an archive for a later step, at the fastest level of compression."""
    write_archive(path, (Member.compress(name, data, level=1) for name, data in files.items()))


def _write_member(out: BinaryIO, member: Member, path: Path) -> bytes:
    """Write one member, and return its entry for the central directory."""
    name, offset = member.name.encode(), out.tell()
    if offset + member.packed_size > MAX_ARCHIVE_BYTES:
        raise InputError(f"{path} would be over the limit of {MAX_ARCHIVE_BYTES:,} bytes.")
    fields = (
        *(_ZIP_2_0, _UTF8_NAMES, member.method, 0, _JANUARY_1980),
        *(member.crc, member.packed_size, member.size, len(name), 0),
    )
    out.write(_LOCAL.pack(b"PK\3\4", *fields) + name)
    out.writelines(member.chunks())
    mode = 0o100755 if member.executable else 0o100644
    made_by = _MADE_ON_UNIX | _ZIP_2_0
    return _CENTRAL.pack(b"PK\1\2", made_by, *fields, 0, 0, 0, mode << 16, offset) + name
