"""Finds sections in 64-bit little-endian ELF files."""

import struct

MAGIC = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<IIQQQQ")
_NO_BITS = 8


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
