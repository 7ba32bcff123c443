"""Reads upstream's machine code, to find which old functions and variables stay in use."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from enginekiln.gpu import elf
from enginekiln.gpu.elf import Symbol
from enginekiln.steps.native.joining.library import Library

# Two extra nodes of the graph: all code and data that stay, and a kernel launch.
_OUTSIDE, _LAUNCH = -1, -2
_LAUNCHER = "__cudaPopCallConfiguration"
_STUBS = {".plt": 16, ".plt.sec": 16, ".plt.got": 8}  # With the size of an entry.
_LOADER_TABLES = (".got", ".got.plt", ".init_array")


class Reach(NamedTuple):
    """What unchanged code can get to. Each is a set of addresses."""

    reached: set[int]
    addressed: set[int]  # Those whose address is taken, rather than only called.
    launching: set[int]  # Those that launch a kernel.


class _Spans:
    """Finds the variable or the table that an address lies in."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        self._sizes = dict(sorted(spans))
        self._starts = list(self._sizes)

    def start_of(self, address: int) -> int | None:
        if not (index := bisect_right(self._starts, address)):
            return None
        start = self._starts[index - 1]
        return start if address < start + self._sizes[start] else None


def _functions(symbols: list[Symbol]) -> set[int]:
    return {symbol.address for symbol in symbols if symbol.kind == elf.FUNCTION}


def _variables(symbols: list[Symbol]) -> _Spans:
    return _Spans((symbol.address, symbol.size) for symbol in symbols if symbol.kind == elf.OBJECT)


class References:
    """The graph of references among some functions and variables, and from all others to them."""

    def __init__(
        self, library: Library, private: list[Symbol], shared: list[Symbol], watched: list[Symbol]
    ) -> None:
        """Read the library, with a node for each symbol.

        `private` are the replaced sources' own symbols, and `shared` those that they may have
        contributed. The `watched` functions stay, so only the references to them are of interest.
        """
        self._library = library
        self._private = _functions(private)
        self._inside = self._private | _functions(shared)
        self._functions = self._inside | _functions(watched)
        self._variables = _variables(shared)
        self._calls: dict[int, set[int]] = defaultdict(set)
        self._addresses: dict[int, set[int]] = defaultdict(set)
        skipped = self._tables(_LOADER_TABLES), _variables(private)
        pointers = {
            at: node
            for at, pointer in library.pointers.items()
            if (node := self._node(pointer.target)) and not any(s.start_of(at) for s in skipped)
        }
        # A pointer outside every variable is a constant of the code that loads it.
        named = _variables(library.symbols(elf.OBJECT))
        loaded = self._read_code({at: to for at, to in pointers.items() if not named.start_of(at)})
        for at in pointers.keys() - loaded:
            self._addresses[self._variables.start_of(at) or _OUTSIDE].add(pointers[at])
        # Other sources cannot name these, so such a reference is one that was misread.
        self._calls[_OUTSIDE] -= self._private
        self._addresses[_OUTSIDE] -= self._private

    def _node(self, address: int | None) -> int | None:
        if address is None or address in self._functions:
            return address
        return self._variables.start_of(address)

    def _read_code(self, constants: dict[int, int]) -> set[int]:
        """Add the references of all functions, and return the `constants` that they load."""
        library, slots, loaded = self._library, self._slots(), set[int]()
        called = {at: at for at in self._functions} | self._stubs(slots)
        pointing = called | slots | constants
        for start, size in library.room.items():
            user = start if start in self._inside else _OUTSIDE
            for at, is_operand in library.machine.uses(library.code(start, size), start):
                if not is_operand and at in called:
                    self._calls[user].add(called[at])
                elif is_operand and (node := pointing.get(at) or self._variables.start_of(at)):
                    self._addresses[user].add(node)
                    loaded.add(at)
        return loaded & constants.keys()

    def _slots(self) -> dict[int, int]:
        """Map the entries of the global offset table to the nodes that they point to."""
        tables = self._tables([".got", ".got.plt"])
        return {
            at: node
            for at, pointer in self._library.pointers.items()
            if tables.start_of(at)
            and (node := _LAUNCH if pointer.name == _LAUNCHER else self._node(pointer.target))
        }

    def _stubs(self, slots: dict[int, int]) -> dict[int, int]:
        """Map the entries of the procedure linkage table to the nodes that they jump to."""
        library, stubs = self._library, dict[int, int]()
        for name in _STUBS.keys() & library.sections.keys():
            section, size = library.sections[name], _STUBS[name]
            for at in range(section.address, section.address + section.size, size):
                for target, _ in library.machine.uses(library.code(at, size, name), at):
                    stubs |= {at: slots[target]} if target in slots else {}
        return stubs

    def _tables(self, names: Iterable[str]) -> _Spans:
        sections = self._library.sections
        return _Spans((sections[n].address, sections[n].size) for n in names if n in sections)

    def reach(self, roots: Iterable[int], replaced: Collection[int]) -> Reach:
        """Follow the references from unchanged code and `roots`. A replaced node leads nowhere."""
        reached, addressed = set(roots), set[int]()
        waiting = [_OUTSIDE, *(at for at in reached if at not in replaced)]
        while waiting:
            user = waiting.pop()
            addressed |= self._addresses[user]
            new = (self._calls[user] | self._addresses[user]) - reached
            reached |= new
            waiting += (at for at in new if at not in replaced)
        launching = {at for at in reached if _LAUNCH in self._calls[at] | self._addresses[at]}
        return Reach(reached, addressed, launching)
