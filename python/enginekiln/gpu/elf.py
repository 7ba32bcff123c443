"""The sections of 64-bit little-endian ELF files, and what they need in order to load."""

import struct
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<IIQQQQ")
_NO_BITS = 8
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29


class Needs(NamedTuple):
    libraries: list[str]
    search_paths: list[str]
    symbol_versions: list[str]


def sections(data: bytes | bytearray) -> dict[str, range]:
    """Where each section lies in the file. Raises ValueError if the file is damaged."""
    try:
        (table,) = struct.unpack_from("<Q", data, 0x28)
        entry_size, count, names_index = struct.unpack_from("<3H", data, 0x3A)
        headers = [_SECTION.unpack_from(data, table + i * entry_size) for i in range(count)]
        names = headers[names_index][4] if headers else 0
    except (struct.error, IndexError, OverflowError):
        raise ValueError("its section table is cut off") from None
    found = {}
    for name_offset, kind, _, _, offset, size in headers:
        if kind != _NO_BITS:
            start = names + name_offset
            name = data[start : start + 256].partition(b"\0")[0].decode("latin-1")
            if offset + size > len(data):
                raise ValueError(f"its section {name} is cut off")
            found[name] = range(offset, offset + size)
    return found


def dynamic_needs(data: bytes | bytearray) -> Needs:
    found = sections(data)

    def text(offset: int) -> str:
        start = found[".dynstr"].start + offset
        return data[start : data.index(0, start)].decode()

    dynamic = found.get(".dynamic", range(0))
    entries = list(struct.iter_unpack("<qQ", data[dynamic.start : dynamic.stop]))
    versions = []
    table = found.get(".gnu.version_r", range(0))
    at, step = table.start, len(table)
    while step:
        count, first, step = struct.unpack_from("<2xH4xII", data, at)
        item = at + first
        for _ in range(count):
            name, following = struct.unpack_from("<8xII", data, item)
            versions.append(text(name))
            item += following
        at += step
    return Needs(
        [text(value) for tag, value in entries if tag == _NEEDED],
        [text(value) for tag, value in entries if tag in (_RPATH, _RUNPATH)],
        versions,
    )
