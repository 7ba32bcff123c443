"""Plans how recompiled objects are joined to upstream's library.

The plan says which old functions jump to new ones, and which old ones the new code calls. None is
made unless `proof` finds it safe.
"""

from collections.abc import Sequence
from typing import NamedTuple

from enginekiln.gpu import elf
from enginekiln.steps.native.joining import names, proof
from enginekiln.steps.native.joining.initializers import Start, ordered_initializers
from enginekiln.steps.native.joining.library import CONTAINER, Library, UnjoinableError
from enginekiln.steps.native.joining.names import readable
from enginekiln.steps.native.joining.replacement import Replacement

_RELAY_BYTES = 16
_TOO_SHORT = "is too short in upstream's binary to hold a jump"


class LinkPlan(NamedTuple):
    """The edits to upstream's library, and the ties between it and ours. Numbers are addresses."""

    moved: dict[int, str]  # Upstream's functions that now jump to ours.
    relays: dict[int, int]  # For those that are too short for that, the place of their jump.
    still_named: set[int]  # Those of them that unchanged code calls, or takes the address of.
    borrowed: dict[str, int]  # Upstream's functions that ours call.
    gone: set[int]  # Those that the patches removed.
    initializers: list[Start]  # All that run at load, in order.
    dropped: set[int]  # The replaced sources' containers of GPU code.
    exported: list[str]


def plan_link(change: Replacement, order: Sequence[str]) -> LinkPlan:
    """Make the plan. `order` has all patched sources, as a whole compile would link them."""
    library = change.library
    proof.check_symbols(change)
    moved, borrowed = _moved(change), _borrowed(change)
    reached = proof.check_uses(change, moved, borrowed.values())
    strong = {s.address for name, s in change.suspects.items() if name in change.was_strong}
    old = strong | {symbol.address for symbol in change.private if symbol.kind == elf.FUNCTION}
    return LinkPlan(
        moved,
        _relays(library, moved, old.intersection(library.initializers)),
        moved.keys() & reached,
        borrowed,
        {
            at
            for at in strong - moved.keys()
            if library.room.get(at, 0) >= len(library.machine.trap)
        },
        ordered_initializers(library, change.objects, old, order),
        {symbol.address for symbol in change.private if symbol.name == CONTAINER},
        sorted(filter(change.exports, change.defined)),
    )


def _moved(change: Replacement) -> dict[int, str]:
    """Map each old function that the objects define again to its name."""
    library, moved = change.library, dict[int, str]()
    for name, own in sorted(change.defined.items()):
        if not (theirs := library.shared.get(name)):
            continue
        was_ours = name in change.was_defined or name in change.stock.inline
        if (own.is_strong or theirs.binding == elf.STRONG) and not was_ours:
            raise UnjoinableError(f"{readable(name)} may be defined by an unchanged source too")
        # Each side can keep its copy of an inline function. For CUTLASS's it must, as our version
        # may differ from that of the unchanged code.
        is_apart = not own.is_strong and (name not in change.suspects or names.is_cutlass(name))
        if is_apart or not own.is_function:
            continue
        other = moved.get(theirs.address, name)
        if name not in change.suspects:
            cause = "is defined by an unchanged source too"
        elif library.room.get(theirs.address, 0) < len(library.machine.branch(0, 0)):
            cause = _TOO_SHORT
        elif change.places[other] != change.places[name]:
            cause = f"shares its code with {readable(other)} in upstream's binary"
        else:
            moved[theirs.address] = other
            continue
        if own.is_strong or other != name:
            raise UnjoinableError(f"{readable(name)} {cause}")
    return moved


def _borrowed(change: Replacement) -> dict[str, int]:
    """Find the functions of upstream's library that the objects call."""
    borrowed = {}
    for name in sorted(change.undefined):
        theirs = change.library.shared.get(name)
        # The compiler's and libstdc++'s own code comes with our link.
        if not theirs or names.is_standard(name):
            continue
        if theirs.kind == elf.FUNCTION:
            borrowed[name] = theirs.address
        elif name not in change.library.exported and name not in change.was_strong:
            raise UnjoinableError(f"upstream's binary hides the variable {readable(name)}")
    return borrowed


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
        raise UnjoinableError(f"{readable(moved[at])} {_TOO_SHORT}")
    return relays
