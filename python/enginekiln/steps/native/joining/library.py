"""Reads upstream's extension library, and works out which source each function came from."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from enginekiln.gpu import elf
from enginekiln.gpu.elf import Section, Symbol
from enginekiln.steps.native.joining.machines import INSTRUCTION_SETS

_NVCC_FILE = re.compile(r"(?:tmpxft_\w+-\d+_)?(.*?)(?:\.compute_\w+)?\.cudafe1\.cpp")
CONTAINER = "fatbinData"  # The private symbol of a source's GPU code.
_STARTUP = "frame_dummy"


class UnjoinableError(Exception):
    """Joining may not give what a whole compile gives. The message says why."""


class BrokenSourcesError(Exception):
    """The patched sources could not be linked and loaded in any way. The message says why."""


class Pointer(NamedTuple):
    """A relocation: the pointer that the loader writes at some address."""

    target: int | None  # None outside the library.
    name: str  # Empty if no other library can take the target's place.


class Library:
    """The symbols, relocations and code of upstream's library."""

    def __init__(self, data: bytearray, module: str, cpu: str, sources: Sequence[str]) -> None:
        """`sources` are upstream's, in the order of its build files."""
        if cpu not in INSTRUCTION_SETS:
            raise UnjoinableError(f"enginekiln knows no instructions of {cpu}")
        self.data, self.machine, self.sources = data, INSTRUCTION_SETS[cpu], list(sources)
        try:
            self._sections, self.segments = elf.section_table(data), elf.segments(data)
        except ValueError:
            raise UnjoinableError("upstream's binary is not an ELF library") from None
        self.sections = {section.name: section for section in self._sections}
        # What other sources can use, which includes what the linker then hid.
        self.shared: dict[str, Symbol] = {}
        self._files: list[tuple[str, list[Symbol]]] = []
        self._read_symbols()
        self._require_plain_link()
        self.entry = f"PyInit_{module}"
        if self.entry not in self.exported:
            raise UnjoinableError(f"upstream's binary has no {self.entry}")
        self.private = self._private_symbols()

    def _read_symbols(self) -> None:
        """Sort the symbols into those that all sources share, and each source's private ones."""
        for symbol in elf.symbols(self.data, self._sections, ".symtab"):
            if symbol.kind == elf.FILE:
                named = _NVCC_FILE.fullmatch(symbol.name)
                self._files.append((f"{named[1]}.cu" if named else symbol.name, []))
            elif not (symbol.section and symbol.name and self._files):
                continue
            elif symbol.binding != elf.LOCAL or symbol.is_hidden or not self._files[-1][0]:
                self.shared[symbol.name] = symbol
            else:
                self._files[-1][1].append(symbol)

    def _require_plain_link(self) -> None:
        """Refuse a library whose sources cannot be told apart, or that cannot be edited."""
        # The linker's own file, which comes last, has no name either.
        names = {name for name, _ in self._files[:-1]}
        for is_so, cause in (
            (not self._files, "has no symbol table"),
            (names & {"<artificial>", ""}, "was optimized across its sources"),
            ("__nv_relfatbin" in self.sections, "links GPU code across its sources"),
            (".relr.dyn" in self.sections, "has packed relocations"),
            (
                not any(last.is_writable for last in self.segments[-1:]),
                "does not end in writable memory",
            ),
        ):
            if is_so:
                raise UnjoinableError(f"upstream's binary {cause}")

    def _private_symbols(self) -> dict[str, list[Symbol]]:
        """Map each source to its private symbols.

        The symbol table has only base names, so equal names are told apart by their order.
        """
        found, listed = defaultdict(list), defaultdict(list)
        for name, own in sorted(self._files, key=lambda file: _container_of(file[1])):
            found[name].append(own)
        for source in self.sources:
            listed[posixpath.basename(source)].append(source)
        private: dict[str, list[Symbol]] = {}
        for name in listed.keys() & found.keys():
            is_ordered = len(found[name]) == 1 or all(map(_container_of, found[name]))
            if len(listed[name]) != len(found[name]) or not is_ordered:
                raise UnjoinableError(f"the sources that are named {name} cannot be told apart")
            private |= zip(listed[name], found[name], strict=True)
        places = [at for source in self.sources if (at := _container_of(private.get(source, [])))]
        # Some are missing where upstream built for other GPUs.
        if 2 * len(private) < len(self.sources) or places != sorted(places):
            raise UnjoinableError("upstream's binary was not linked as its build files say")
        return private

    @cached_property
    def _dynamic_symbols(self) -> list[Symbol]:
        return elf.symbols(self.data, self._sections, ".dynsym")

    @cached_property
    def exported(self) -> set[str]:
        return {symbol.name for symbol in self._dynamic_symbols if symbol.section}

    def symbols(self, kind: int) -> list[Symbol]:
        """List all functions, or all variables, of every source."""
        every = [*self.shared.values(), *(symbol for _, own in self._files for symbol in own)]
        return [symbol for symbol in every if symbol.kind == kind]

    @cached_property
    def room(self) -> dict[int, int]:
        """The number of bytes from each function's start to the next one's."""
        starts = sorted({function.address for function in self.symbols(elf.FUNCTION)})
        text = self.sections[".text"]
        inside = [at for at in starts if 0 <= at - text.address < text.size]
        return {start: end - start for start, end in pairwise([*inside, text.address + text.size])}

    @cached_property
    def pointers(self) -> dict[int, Pointer]:
        """The relocations, by the address that each one writes."""
        found = {}
        for name in {".rela.dyn", ".rela.plt"} & self.sections.keys():
            for address, _, index, addend in elf.relocations(self.data, self.sections[name]):
                symbol = self._dynamic_symbols[index]
                is_own = not index or (symbol.section and symbol.kind != elf.THREAD_LOCAL)
                found[address] = Pointer(symbol.address + addend if is_own else None, symbol.name)
        return found

    @property
    def initializers(self) -> list[int]:
        """The functions that run when the library is loaded."""
        table = self.sections[".init_array"]
        places = range(table.address, table.address + table.size, 8)
        return [target for at in places if (target := self.pointers[at].target)]

    def offset(self, address: int, section: Section) -> int:
        """Convert an address in a section to a position in the file."""
        return address - section.address + section.offset

    def code(self, address: int, size: int, section: str = ".text") -> bytes:
        """Return the instructions at an address."""
        start = self.offset(address, self.sections[section])
        return bytes(self.data[start : start + size])

    @cached_property
    def owners(self) -> dict[int, str]:
        """The source of each private function, by the function's address."""
        return {
            symbol.address: source
            for source, own in self.private.items()
            for symbol in own
            if symbol.kind == elf.FUNCTION
        }

    @cached_property
    def startup(self) -> int:
        """The address of the C runtime's initializer, which precedes the code of every source."""
        return next((s.address for s in self.symbols(elf.FUNCTION) if s.name == _STARTUP), 0)

    def shared_functions_of(self, sources: Collection[str]) -> dict[str, Symbol]:
        """Return every non-private function that may have come from one of some sources.

        The symbol table names no source for these. But a linker keeps the order of its inputs, so
        a source's code lies between the private functions of earlier and of later sources.
        """
        rank = {source: index for index, source in enumerate(self.sources)}
        marks = [(at, rank[own]) for at, own in sorted(self.owners.items()) if at > self.startup]
        if marks != sorted(marks, key=lambda mark: mark[1]):
            marks = []
        # Code that seldom runs is gathered from all sources, and put before the rest.
        spans = [range(self.startup)]
        for source in sources:
            start = max((at for at, own in marks if own < rank[source]), default=0)
            stop = min((at for at, own in marks if own > rank[source]), default=1 << 63)
            spans.append(range(start, stop))
        return {
            name: symbol
            for name, symbol in self.shared.items()
            if symbol.kind == elf.FUNCTION and any(symbol.address in span for span in spans)
        }


def _container_of(private: list[Symbol]) -> int:
    """Return the address of a source's GPU code, given its private symbols, or 0 if it has none."""
    return next((symbol.address for symbol in private if symbol.name == CONTAINER), 0)
