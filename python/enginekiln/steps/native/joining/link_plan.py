"""Plans how recompiled objects are joined to upstream's library.

The plan says which old functions jump to new ones, and which old ones the new code calls. It is
refused if any outdated code, or a second copy of a variable, would stay in use.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from enginekiln.gpu import elf
from enginekiln.gpu.elf import Symbol
from enginekiln.steps.native.joining import names
from enginekiln.steps.native.joining.library import Library, UnjoinableError, container_of

# Two extra nodes of the call graph: all code that is not replaced, and a kernel launch.
_OUTSIDE, _LAUNCH = -1, -2
_LAUNCHER = "__cudaPopCallConfiguration"
_STUBS = {".plt": 16, ".plt.sec": 16, ".plt.got": 8}
_REGISTRATION = "__cudaRegisterAll"
_RELAY_BYTES = 16
_TOO_SHORT = "is too short in upstream's binary to hold a jump"


class Definition(NamedTuple):
    """A global symbol that one of the new objects defines."""

    symbol: Symbol
    place: tuple[int, int, int]  # Object, section and offset; equal for aliases.
    is_mutable: bool


class Objects(NamedTuple):
    """The global symbols that the new objects define, and those that they still need."""

    defined: dict[str, Definition]
    undefined: set[str]

    @classmethod
    def read(cls, objects: Iterable[bytes]) -> "Objects":
        defined, undefined = dict[str, Definition](), set[str]()
        for index, data in enumerate(objects):
            sections = elf.layout(data)[0]
            for symbol in elf.symbols(data, sections, ".symtab"):
                if symbol.binding == elf.LOCAL:
                    continue
                if not symbol.section:
                    undefined.add(symbol.name)
                elif symbol.binding == elf.STRONG or symbol.name not in defined:
                    home = sections[symbol.section].name if symbol.section < len(sections) else ""
                    is_mutable = not home.startswith((".rodata", ".data.rel.ro", ".text"))
                    place = (index, symbol.section, symbol.address)
                    defined[symbol.name] = Definition(symbol, place, is_mutable)
        return cls(defined, undefined - defined.keys())


class LinkPlan(NamedTuple):
    """The edits to upstream's library, and the ties between it and ours. Numbers are addresses."""

    moved: dict[int, str]  # Upstream's functions that now jump to ours.
    relays: dict[int, int]  # For those that are too short for that, the place of their jump.
    still_named: set[int]  # Those of them that unchanged code calls, or takes the address of.
    borrowed: dict[str, int]  # Upstream's functions that ours call.
    gone: set[int]  # Those that the patches removed.
    initializers: list[int]  # Those that still run.
    dropped: set[int]  # The containers of GPU code that nothing can launch any more.
    exported: list[str]


def plan_link(library: Library, objects: Objects, replaced: Collection[str], text: str) -> LinkPlan:
    """Plan to replace some sources with the objects.

    `text` is what the replaced sources, and the changed headers, held before the patches.
    """
    near = library.shared_functions_near(replaced)
    moved, borrowed = _moved(library, objects, near), _borrowed(library, objects)
    private = {source: library.private.get(source, []) for source in replaced}
    old = {s.address for own in private.values() for s in own if s.kind == elf.FUNCTION}
    variables = _doubled_variables(library, objects)
    uses = _uses(library, near | old, [s for own in private.values() for s in own], variables)
    uses[_OUTSIDE] |= set(borrowed.values())
    reached = _reached(uses, moved)
    for variable in variables:
        if variable.address in reached or variable.kind == elf.THREAD_LOCAL:
            raise UnjoinableError(
                f"{names.readable(variable.name)} has a variable that unchanged sources use too, "
                "and each side would get its own"
            )
    gone, code = set(), names.code_of(text)
    for name, symbol in library.shared.items():
        is_left = symbol.address in near and symbol.kind == elf.FUNCTION
        is_left &= name not in objects.defined or symbol.address not in moved
        if is_left and names.may_be_defined_in(name, code):
            if symbol.address in reached:
                raise UnjoinableError(
                    f"{names.readable(name)} is still called, and the patched sources no longer "
                    "define it with the same parameters. If that is a mistake, make its "
                    "declaration and its definition agree"
                )
            gone.add(symbol.address)
    # The linker kept one copy of each function of a header, and that launches its source's kernels.
    launching = {at for at in reached if _LAUNCH in uses[at]}
    needed = [own for own in private.values() if any(s.address in launching for s in own)]
    old -= {s.address for own in needed for s in own if _REGISTRATION in s.name}
    return LinkPlan(
        moved,
        _relays(library, moved, old.intersection(library.initializers)),
        moved.keys() & reached,
        borrowed,
        {at for at in gone - moved.keys() if library.room[at] >= len(library.machine.trap)},
        [at for at in library.initializers if at not in old],
        {container_of(own) for own in private.values() if own not in needed} - {0},
        sorted(name for name, own in objects.defined.items() if _is_exported(own.symbol, library)),
    )


def _is_exported(symbol: Symbol, library: Library) -> bool:
    """Export new functions, and all variables, so that the loader merges the two copies."""
    is_new = symbol.binding == elf.STRONG and symbol.name not in library.shared
    return not symbol.is_hidden and (symbol.kind != elf.FUNCTION or is_new)


def _moved(library: Library, objects: Objects, near: set[int]) -> dict[int, str]:
    """Map each old function that the objects define again to its name."""
    moved, needed = dict[int, str](), len(library.machine.branch(0, 0))
    for name, ours in sorted(objects.defined.items()):
        theirs = library.shared.get(name)
        if not theirs or theirs.kind != elf.FUNCTION:
            continue
        other = objects.defined[moved.get(theirs.address, name)]
        if theirs.address not in near:
            cause = "is defined by an unchanged source too. If that is a mistake, rename it"
        elif library.room.get(theirs.address, 0) < needed:
            cause = _TOO_SHORT
        elif other.place != ours.place:
            cause = f"shares its code with {names.readable(other.symbol.name)} in upstream's binary"
        else:
            # Our CUTLASS may be another version than that of the unchanged code.
            if ours.symbol.binding == elf.STRONG or not names.is_cutlass(name):
                moved.setdefault(theirs.address, name)
            continue
        # Each side can keep its copy of a header's function.
        if ours.symbol.binding == elf.STRONG:
            raise UnjoinableError(f"{names.readable(name)} {cause}")
    return moved


def _relays(library: Library, moved: dict[int, str], unused: set[int]) -> dict[int, int]:
    """Find room, in code that no longer runs, for jumps that do not fit in their own function."""
    spare = (
        place
        for start in sorted({*moved, *unused})
        for place in range(
            start + _RELAY_BYTES, start + library.room[start] - _RELAY_BYTES, _RELAY_BYTES
        )
    )
    needed = len(library.machine.jump(0, 0))
    relays = {at: next(spare, 0) for at in moved if library.room[at] < needed}
    for at in (at for at, place in relays.items() if not place):
        raise UnjoinableError(f"{names.readable(moved[at])} {_TOO_SHORT}")
    return relays


def _borrowed(library: Library, objects: Objects) -> dict[str, int]:
    """Find the functions of upstream's library that the objects call."""
    borrowed = {}
    for name in sorted(objects.undefined - {"__dso_handle", "_GLOBAL_OFFSET_TABLE_"}):
        theirs = library.shared.get(name)
        if not theirs:
            if names.is_engine_code(name) and name not in library.imported:
                raise UnjoinableError(
                    f"{names.readable(name)} is used, and no source defines it with those "
                    "parameters. If that is a mistake, make its declaration and its definition "
                    "agree, and list its source in CMakeLists.txt"
                )
        elif theirs.kind == elf.FUNCTION:
            # The compiler's and libstdc++'s helpers come with our own link.
            if names.is_engine_code(name) or not name.startswith(("_", "atexit")):
                borrowed[name] = theirs.address
        elif name not in library.exported and names.parts(name)[0] != "std":
            raise UnjoinableError(f"upstream's binary hides the variable {names.readable(name)}")
    return borrowed


def _doubled_variables(library: Library, objects: Objects) -> list[Symbol]:
    """List upstream's variables that the objects define too, and the loader would not merge."""
    by_name = {pointer.name for pointer in library.pointers.values()}
    return [
        theirs
        for name, ours in sorted(objects.defined.items())
        if (theirs := library.shared.get(name))
        and theirs.kind != elf.FUNCTION
        and (ours.is_mutable or ours.symbol.binding == elf.STRONG)
        and name not in by_name
        and not name.startswith("DW.ref.")
    ]


def _indirect(library: Library) -> dict[int, int]:
    """Map each GOT slot and PLT stub to the function that it leads to."""
    functions = {function.address for function in library.functions}
    slots = {
        at: _LAUNCH if pointer.name == _LAUNCHER else pointer.target or 0
        for at, pointer in library.pointers.items()
        if pointer.name == _LAUNCHER or pointer.target in functions
    }
    stubs = dict[int, int]()
    for name in _STUBS.keys() & library.sections.keys():
        section, size = library.sections[name], _STUBS[name]
        for at in range(section.address, section.address + section.size, size):
            for target, _ in library.machine.uses(library.code(at, size, name), at):
                stubs |= {at: slots[target]} if target in slots else {}
    return slots | stubs


def _uses(
    library: Library, inside: set[int], private: list[Symbol], variables: list[Symbol]
) -> dict[int, set[int]]:
    """Build the graph of which `inside` functions and `variables` each function refers to.

    All other code counts as the one node `_OUTSIDE`.
    """
    watched = {at: at for at in inside}
    watched |= {at: to for at, to in _indirect(library).items() if to in inside or to == _LAUNCH}
    operands = watched | {at: v.address for v in variables for at in range(v.address, _end(v))}
    uses: dict[int, set[int]] = defaultdict(set)
    for start, size in library.room.items():
        found = library.machine.uses(library.code(start, size), start)
        used = {
            operands[at] for at, is_operand in found if at in (operands if is_operand else watched)
        }
        uses[start if start in inside else _OUTSIDE] |= used
    # Tables of pointers count too, but for the loader's own, and those of the replaced sources.
    spans = [(symbol.address, _end(symbol)) for symbol in private if symbol.kind == elf.OBJECT]
    spans += [
        (section.address, section.address + section.size)
        for name, section in library.sections.items()
        if name in (".got", ".got.plt", ".init_array")
    ]
    spans.sort()
    for at, pointer in library.pointers.items():
        index = bisect_right(spans, at, key=lambda span: span[0]) - 1
        if pointer.target in operands and not (index >= 0 and at < spans[index][1]):
            uses[_OUTSIDE].add(operands[pointer.target])
    return uses


def _end(symbol: Symbol) -> int:
    return symbol.address + symbol.size


def _reached(uses: Mapping[int, set[int]], moved: Collection[int]) -> set[int]:
    """Return what unchanged code can reach. A replaced function leads no further."""
    reached, waiting = set[int](), [_OUTSIDE]
    while waiting:
        new = uses.get(waiting.pop(), set()) - reached
        reached |= new
        waiting += (at for at in new if at not in moved)
    return reached
