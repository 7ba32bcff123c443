"""Reads the object file of one source: what it defines, what it uses, and what runs at load."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from enginekiln.gpu import elf
from enginekiln.gpu.elf import Relocation, Section, Symbol

_RELOCATIONS = 4  # A kind of section.
_LOADED, _IN_GROUP = 0x2, 0x200  # Flags of sections. The linker keeps one copy of each group.
_SECTION, _RESOLVER = 3, 10  # Kinds of symbols.
_CALLS = {4, 282, 283}  # The relocations of calls and jumps, for x86-64 and AArch64.
_CONSTANT = (".rodata", ".data.rel.ro", ".text")
_INITIALIZERS = ".init_array"
_REGISTRATION = "__cudaRegisterAll"


class Definition(NamedTuple):
    """A global symbol that an object defines."""

    symbol: Symbol
    is_mutable: bool

    @property
    def is_strong(self) -> bool:
        """Whether no other source can define it. Inline functions and templates are not strong."""
        return self.symbol.binding == elf.STRONG

    @property
    def is_function(self) -> bool:
        return self.symbol.kind == elf.FUNCTION


class Initializer(NamedTuple):
    """A function that runs when the library is loaded."""

    section: str
    offset: int
    registers_kernels: bool


class ObjectFile:
    """The symbols and relocations of an object file."""

    def __init__(self, data: bytes) -> None:
        self._data, self._sections = data, elf.section_table(data)
        self._symbols = elf.symbols(data, self._sections, ".symtab")
        shared = [symbol for symbol in self._symbols if symbol.binding != elf.LOCAL]
        self.undefined = {symbol.name: symbol for symbol in shared if not symbol.section}
        self.defined = {s.name: Definition(s, self._is_mutable(s)) for s in shared if s.section}

    def _home(self, symbol: Symbol) -> Section:
        """Return a symbol's section, or the empty first one for an absolute or common symbol."""
        return self._sections[symbol.section if symbol.section < len(self._sections) else 0]

    def _is_mutable(self, symbol: Symbol) -> bool:
        return not self._home(symbol).name.startswith(_CONSTANT)

    def _relocations(self) -> Iterator[tuple[int, Relocation]]:
        """Yield the relocations of code and data, each after the index of its section."""
        for table in self._sections:
            section = self._sections[table.info if table.kind == _RELOCATIONS else 0]
            if section.flags & _LOADED and section.name != ".eh_frame":
                yield from ((table.info, each) for each in elf.relocations(self._data, table))

    def obstacle(self) -> str:
        """Name a feature of the source that only a real link can honour, if it has one."""
        for section in self._sections:
            if section.name.startswith((".fini_array", ".ctors", ".dtors", f"{_INITIALIZERS}.")):
                return "has a destructor function, or an initializer with a priority"
        for symbol, _ in self.defined.values():
            is_weak = symbol.binding != elf.STRONG and not self._home(symbol).flags & _IN_GROUP
            if is_weak or symbol.kind == _RESOLVER:
                return f"leaves the choice of {symbol.name} to the linker or the loader"
        return ""

    def initializers(self) -> list[Initializer]:
        """List the functions that run at load, in their order."""
        registrations = {(s.section, s.address) for s in self._symbols if _REGISTRATION in s.name}
        found = []
        for index, relocation in self._relocations():
            if self._sections[index].name == _INITIALIZERS:
                symbol = self._symbols[relocation.symbol]
                offset = symbol.address + relocation.addend
                registers = (symbol.section, offset) in registrations
                found.append(Initializer(self._home(symbol).name, offset, registers))
        return found

    def addressed(self) -> set[str]:
        """Name the symbols whose address a program could read. A vtable's entries are not."""
        return {
            self._symbols[relocation.symbol].name
            for index, relocation in self._relocations()
            if relocation.kind not in _CALLS and "._ZTV" not in self._sections[index].name
        }

    def kernels(self) -> set[str]:
        """Name the host functions that stand for kernels. CUDA registers each by its name."""
        if not any(section.name == ".nv_fatbin" for section in self._sections):
            return set()
        tables = (elf.contents(self._data, s) for s in self._sections if ".rodata" in s.name)
        strings = set(b"\0".join(tables).decode(errors="replace").split("\0"))
        return strings & self.defined.keys()

    def source_dependencies(self) -> dict[str, str]:
        """Map each inline function to something of this source alone that it uses, or to "".

        That is a strong symbol or a private variable, used directly or through other code. The
        object must have a section for each symbol, and must be compiled without inlining.
        """
        users = defaultdict(set)
        for index, relocation in self._relocations():
            users[self._symbols[relocation.symbol].section].add(index)
        causes = {
            symbol.section: symbol.name
            for symbol in self._symbols
            if symbol.section and symbol.kind not in (_SECTION, elf.FILE)
            if symbol.binding == elf.STRONG
            or (symbol.binding == elf.LOCAL and symbol.size and self._is_mutable(symbol))
        }
        waiting = list(causes)
        while waiting:
            used = waiting.pop()
            new = sorted(users[used] - causes.keys())
            causes |= dict.fromkeys(new, causes[used])
            waiting += new
        return {
            name: causes.get(own.symbol.section, "")
            for name, own in self.defined.items()
            if own.is_function and not own.is_strong
        }
