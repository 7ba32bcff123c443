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
    address: int
    offset: int
    size: int
    link: int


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


def layout(data: bytes | bytearray) -> tuple[list[Section], list[Segment]]:
    """Return the file's sections, and the segments that are loaded."""
    with _opened(data) as file:
        found = [
            Section(s.name, s["sh_addr"], s["sh_offset"], s["sh_size"], s["sh_link"])
            for s in file.iter_sections()
        ]
        first, step = file["e_phoff"], file["e_phentsize"]
        return found, [
            Segment(first + index * step, s["p_vaddr"], s["p_memsz"], bool(s["p_flags"] & 2))
            for index, s in enumerate(file.iter_segments())
            if s["p_type"] == "PT_LOAD"
        ]


def contents(data: bytes | bytearray, section: Section) -> bytes:
    """Return a section's bytes."""
    return bytes(data[section.offset : section.offset + section.size])


def symbols(data: bytes | bytearray, found: list[Section], table: str) -> list[Symbol]:
    """Read the symbol table of that name. elftools would take seconds for a large library's."""
    section = next((section for section in found if section.name == table), None)
    if not section:
        return []
    names, rows = contents(data, found[section.link]), contents(data, section)
    return [
        Symbol(
            names[at : names.index(0, at)].decode(errors="surrogateescape"),
            *(address, size, info & 15, info >> 4, other & 3 in (1, 2), index),
        )
        for at, info, other, index, address, size in struct.iter_unpack("<IBBHQQ", rows)
    ]
