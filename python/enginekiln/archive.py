"""Zip archives whose compressed members can be copied without touching them."""

import os
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import deflate

from enginekiln import atomic
from enginekiln.errors import InputError

# The largest real wheel has 6,620 members, and one member of 1.1 GB. These limits also
# keep our output within plain zip, without the zip64 extensions.
MAX_MEMBERS = 60_000
MAX_ARCHIVE_BYTES = 3 << 30
MAX_MEMBER_BYTES = 3 << 30
MAX_UNPACKED_BYTES = 8 << 30
_MAX_DIRECTORY_BYTES = 32 << 20

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_UTF8_NAMES, _MADE_ON_UNIX, _ZIP_2_0, _JANUARY_1980 = 0x800, 0x300, 20, 0x21


class Member(NamedTuple):
    """A file in compressed form."""

    name: str
    executable: bool
    method: int
    crc: int
    size: int
    packed: bytes | bytearray

    @classmethod
    def compress(
        cls, name: str, data: bytes | bytearray, executable: bool = False, level: int = 6
    ) -> "Member":
        # The pinned libdeflate gives the same bytes everywhere, unlike the host's zlib.
        packed = deflate.deflate_compress(data, level) if data else b""
        method = zipfile.ZIP_DEFLATED if data else zipfile.ZIP_STORED
        return cls(name, executable, method, deflate.crc32(data), len(data), packed)


def check_limits(source: object, members: int = 0, largest: int = 0, total: int = 0) -> None:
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
    if {"", ".", ".."} & set(name.split("/")) or "\\" in name:
        raise InputError(f"{source} has a member outside its tree: {name!r}. Do not use it.")


class Archive:
    """Reads a zip file, refusing one that is damaged, unsafe or beyond the limits."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        try:
            self._entries = self._read_directory()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def is_executable(self, name: str) -> bool:
        return bool(self._entries[name].external_attr >> 16 & 0o100)

    def member(self, name: str) -> Member:
        entry = self._entries[name]
        header = os.pread(self._file.fileno(), _LOCAL.size, max(entry.header_offset, 0))
        if len(header) < _LOCAL.size or not header.startswith(b"PK\3\4"):
            raise self._damaged(f"{name} has no header")
        self._file.seek(entry.header_offset + _LOCAL.size + sum(_LOCAL.unpack(header)[-2:]))
        packed = self._file.read(entry.compress_size)
        executable = self.is_executable(name)
        return Member(name, executable, entry.compress_type, entry.CRC, entry.file_size, packed)

    def read(self, name: str) -> bytearray:
        if name not in self:
            raise self._damaged(f"it has no {name}")
        member = self.member(name)
        try:
            if member.method == zipfile.ZIP_STORED or not member.size:
                data = bytearray(member.packed[: member.size])
            else:
                data = deflate.deflate_decompress(member.packed, member.size)
        except deflate.DeflateError:
            raise self._damaged(f"{name} does not unpack") from None
        if len(data) != member.size or deflate.crc32(data) != member.crc:
            raise self._damaged(f"{name} fails its checksum")
        return data

    def _damaged(self, cause: object) -> InputError:
        return InputError(f"{self.path} is damaged: {cause}. Download or build it again.")

    def _read_directory(self) -> dict[str, zipfile.ZipInfo]:
        size = self._file.seek(0, os.SEEK_END)
        if size > MAX_ARCHIVE_BYTES:
            raise InputError(f"{self.path} is over the limit of {MAX_ARCHIVE_BYTES:,} bytes.")
        self._check_end_record(size)
        try:
            listed = zipfile.ZipFile(self._file).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            raise self._damaged(error) from None
        files = [entry for entry in listed if not entry.filename.endswith("/")]
        sizes = [max(entry.file_size, entry.compress_size) for entry in files]
        check_limits(self.path, len(listed), max(sizes, default=0), sum(sizes))
        entries = {}
        for entry in files:
            check_name(self.path, entry.filename)
            if entry.filename in entries:
                raise self._damaged(f"it holds {entry.filename} twice")
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise self._damaged(f"{entry.filename} is not compressed with deflate")
            entries[entry.filename] = entry
        return entries

    def _check_end_record(self, size: int) -> None:
        """Refuse a huge directory before zipfile spends minutes on it."""
        self._file.seek(max(size - (1 << 16) - _END.size, 0))
        tail = self._file.read()
        at = tail.rfind(b"PK\5\6")
        if at < 0 or len(tail) - at < _END.size:
            raise self._damaged("it is cut off, or not a zip file")
        members, directory_bytes = _END.unpack_from(tail, at)[4:6]
        oversized = directory_bytes > _MAX_DIRECTORY_BYTES
        check_limits(self.path, MAX_MEMBERS + 1 if oversized else members)


def write_archive(path: Path, members: Iterable[Member]) -> None:
    """Write members in the order given, with nothing of the host or the clock."""
    with atomic.replacing(path) as scratch, scratch.open("wb", buffering=1 << 20) as out:
        directory = [_write_member(out, member, path) for member in members]
        check_limits(path, len(directory))
        start, listing = out.tell(), b"".join(directory)
        count = len(directory)
        out.write(listing + _END.pack(b"PK\5\6", 0, 0, count, count, len(listing), start, 0))


def _write_member(out: BinaryIO, member: Member, path: Path) -> bytes:
    name, offset = member.name.encode(), out.tell()
    if offset + len(member.packed) > MAX_ARCHIVE_BYTES:
        raise InputError(f"{path} would be over the limit of {MAX_ARCHIVE_BYTES:,} bytes.")
    fields = (
        *(_ZIP_2_0, _UTF8_NAMES, member.method, 0, _JANUARY_1980),
        *(member.crc, len(member.packed), member.size, len(name), 0),
    )
    out.write(_LOCAL.pack(b"PK\3\4", *fields) + name)
    out.write(member.packed)
    mode = 0o100755 if member.executable else 0o100644
    return _CENTRAL.pack(b"PK\1\2", _MADE_ON_UNIX | _ZIP_2_0, *fields, 0, 0, 0, mode << 16, offset) + name
