"""Reads the sections, symbols and dynamic dependencies of ELF files that are in memory."""

# Actions import without bytecode, and a patch edit reads no library.
# ruff: noqa: PLC0415

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

MAGIC = b"\x7fELF\x02\x01"
OBJECT, FUNCTION, FILE, THREAD_LOCAL = 1, 2, 4, 6  # Kinds of symbols.
LOCAL, STRONG = 0, 1  # Their bindings. Any other is weak.
_SECTION = struct.Struct("<IIQQQQII16x")
_ESCAPE = 0xFFFF  # Stands for a section's index that needs more than 16 bits.


def is_library(name: str) -> bool:
    """Say whether a file is named like a shared library."""
    return name.endswith(".so") or ".so." in name


class Needs(NamedTuple):
    """What the loader must find for a library."""

    libraries: list[str]
    search_paths: list[str]
    symbol_versions: list[str]


class _View(io.BytesIO):
    """A file object over a buffer. A plain BytesIO would copy it, and a library can have 1.1 GB."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data = data

    def read(self, size: int | None = -1) -> bytes:
        at = self.tell()
        chunk = bytes(self._data[at : None if size is None or size < 0 else at + size])
        self.seek(at + len(chunk))
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            return super().seek(len(self._data) + offset)
        return super().seek(offset, whence)


@contextmanager
def _opened(data: bytes | bytearray) -> Iterator["ELFFile"]:
    """Open the file with elftools, and raise ValueError if it is damaged."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        yield ELFFile(_View(data))
    except (ELFError, OverflowError, TypeError) as error:
        raise ValueError(f"its section table is cut off or damaged ({error})") from None


def sections(data: bytes | bytearray) -> dict[str, range]:
    """Return the range of bytes of each section, by its name."""
    with _opened(data) as file:
        stored = [section for section in file.iter_sections() if section["sh_type"] != "SHT_NOBITS"]
    found = {s.name: range(s["sh_offset"], s["sh_offset"] + s["sh_size"]) for s in stored}
    for name, span in found.items():
        if span.stop > len(data):
            raise ValueError(f"its section {name} is cut off")
    return found


def dynamic_needs(data: bytes | bytearray) -> Needs:
    """List the libraries, search paths and symbol versions that a library asks for."""
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.gnuversions import GNUVerNeedSection

    needs = Needs([], [], [])
    with _opened(data) as file:
        for section in file.iter_sections():
            if isinstance(section, DynamicSection):
                for tag in map(vars, section.iter_tags()):
                    needs.libraries.extend([tag["needed"]] if "needed" in tag else [])
                    needs.search_paths.extend(tag[k] for k in ("rpath", "runpath") if k in tag)
            elif isinstance(section, GNUVerNeedSection):
                for _, versions in section.iter_versions():
                    needs.symbol_versions.extend(version.name for version in versions)
    return needs


class Section(NamedTuple):
    """A section's header."""

    name: str
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # Of a symbol table, the section with its names.
    info: int  # Of relocations, the section that they apply to.


class Segment(NamedTuple):
    """A part of the file that the loader maps into memory."""

    header: int  # Its place in the file.
    address: int
    size: int  # In memory.
    is_writable: bool


class Symbol(NamedTuple):
    """A row of a symbol table."""

    name: str
    address: int  # In an object file, the offset in its section.
    size: int
    kind: int
    binding: int
    is_hidden: bool
    section: int  # 0 if it is undefined.


class Relocation(NamedTuple):
    """A place that the linker or the loader fills in with a symbol's address."""

    address: int  # In an object file, the offset in the section.
    kind: int
    symbol: int  # An index in the symbol table.
    addend: int


# The tables below are read with `struct`. elftools takes seconds for those of a large library, or
# of an object with a section for each function.


def _text(table: bytes, at: int) -> str:
    return table[at : table.index(0, at)].decode(errors="surrogateescape")


def section_table(data: bytes | bytearray) -> list[Section]:
    """Return the file's sections. Raise ValueError if it is no ELF file, or is cut off."""
    try:
        start, count, names_at = struct.unpack_from("<40xQ12xHH", data)
        # Where these two need more than 16 bits, they are in the first section's header.
        first = Section(*_SECTION.unpack_from(data, start))
        count, names_at = count or first.size, first.link if names_at == _ESCAPE else names_at
        rows = [_SECTION.unpack_from(data, start + _SECTION.size * at) for at in range(count)]
        names = contents(data, Section(*rows[names_at]))
    except (struct.error, IndexError, OverflowError):
        raise ValueError("its section table is cut off or damaged") from None
    return [Section(_text(names, row[0]), *row[1:]) for row in rows]


def segments(data: bytes | bytearray) -> list[Segment]:
    """Return the segments that are loaded."""
    with _opened(data) as file:
        first, step = file["e_phoff"], file["e_phentsize"]
        return [
            Segment(first + index * step, s["p_vaddr"], s["p_memsz"], bool(s["p_flags"] & 2))
            for index, s in enumerate(file.iter_segments())
            if s["p_type"] == "PT_LOAD"
        ]


def contents(data: bytes | bytearray, section: Section) -> bytes:
    """Return a section's bytes."""
    return bytes(data[section.offset : section.offset + section.size])


def symbols(data: bytes | bytearray, found: list[Section], table: str) -> list[Symbol]:
    """Read the symbol table of that name."""
    by_name = {section.name: section for section in found}
    if not (section := by_name.get(table)):
        return []
    names, rows = contents(data, found[section.link]), contents(data, section)
    read = [
        Symbol(_text(names, at), address, size, info & 15, info >> 4, other & 3 in (1, 2), index)
        for at, info, other, index, address, size in struct.iter_unpack("<IBBHQQ", rows)
    ]
    if wide := by_name.get(f"{table}_shndx"):
        for at, (index,) in enumerate(struct.iter_unpack("<I", contents(data, wide))):
            read[at] = read[at]._replace(section=index) if index else read[at]
    return read


def relocations(data: bytes | bytearray, section: Section) -> list[Relocation]:
    """Read a section of relocations."""
    return list(map(Relocation._make, struct.iter_unpack("<QIIq", contents(data, section))))
