"""Proves that a join gives what compiling every source would give.

Each check yields a message for each thing that it cannot rule out. They assume only that the
program keeps C++'s one-definition rule.
"""

from collections.abc import Iterable, Iterator, Mapping

from enginekiln.gpu import elf
from enginekiln.gpu.elf import Symbol
from enginekiln.steps.native.joining import names
from enginekiln.steps.native.joining.library import BrokenSourcesError, UnjoinableError
from enginekiln.steps.native.joining.names import readable
from enginekiln.steps.native.joining.references import Reach, References
from enginekiln.steps.native.joining.replacement import Replacement


def check_symbols(change: Replacement) -> None:
    """Raise if the symbol tables alone rule the join out."""
    _require_none(UnjoinableError, _obstacles(change))
    _require_none(BrokenSourcesError, _duplicates(change))


def check_uses(change: Replacement, moved: Mapping[int, str], borrowed: Iterable[int]) -> set[int]:
    """Raise if anything outdated may stay in use. Return the addresses of all that does stay.

    Upstream's `moved` functions jump to ours, and ours call the `borrowed` ones.
    """
    shared, compared = [*change.suspects.values(), *change.variables.values()], _compared(change)
    merged = (own.address for name, own in change.variables.items() if name in change.merged)
    references = References(change.library, change.private, shared, compared)
    reach = references.reach([*borrowed, *_entry_points(change)], {*moved, *merged})
    _require_none(UnjoinableError, _stale_functions(change, reach, moved))
    _require_none(UnjoinableError, _stale_kernels(change, reach))
    _require_none(UnjoinableError, _doubled_variables(change, reach))
    _require_none(UnjoinableError, _doubled_addresses(compared, reach))
    _require_none(BrokenSourcesError, _removed_but_used(change, reach))
    return reach.reached


def _require_none(error: type[Exception], messages: Iterator[str]) -> None:
    if message := next(messages, ""):
        raise error(message)


def _obstacles(change: Replacement) -> Iterator[str]:
    """Find what no join could get right, whatever the unchanged code does."""
    yield from filter(None, [change.stock.obstacle])
    for source, each in change.objects.items():
        yield from (f"{source} {cause}" for cause in filter(None, [each.obstacle()]))
    for name in change.stock.strong:
        theirs = change.library.shared.get(name)
        if theirs and theirs.kind == elf.FUNCTION and name not in change.suspects:
            yield f"{readable(name)} is not where its source's code is in upstream's binary"


def _duplicates(change: Replacement) -> Iterator[str]:
    """Find the new strong symbols that an unchanged source surely defines."""
    for name, own in sorted(change.defined.items()):
        theirs = change.library.shared.get(name)
        is_new = name not in change.was_defined and name not in change.suspects
        if own.is_strong and theirs and theirs.binding == elf.STRONG and is_new:
            yield f"{readable(name)} is defined by an unchanged source too. Rename it"


def _entry_points(change: Replacement) -> Iterator[int]:
    """Yield the suspects that the loader, Python or another library may call."""
    initializers = set(change.library.initializers)
    for name, symbol in change.suspects.items():
        is_public = symbol.binding == elf.STRONG or symbol.address in initializers
        if name == change.library.entry or (is_public and name not in change.was_strong):
            yield symbol.address


def _stale_functions(change: Replacement, reach: Reach, moved: Mapping[int, str]) -> Iterator[str]:
    """Find the old functions that stay in use, and may be outdated.

    The linker kept one copy of each inline function. If that came from a replaced source, it may
    hold whatever else that source defined.
    """
    stock = change.stock
    special = next(filter(names.is_special, stock.strong), "")
    for name, symbol in sorted(change.suspects.items()):
        if symbol.address not in reach.reached:
            continue
        used = f"unchanged sources use {readable(name)}"
        if symbol.address in moved:
            if name in change.was_defined and name not in change.defined:
                other = readable(moved[symbol.address])
                yield f"{readable(name)} shares its code with {other} in upstream's binary"
        elif name in stock.inline:
            if cause := stock.inline[name] or stock.constant:
                yield f"{used}, and upstream's copy of it may hold the old {readable(cause)}"
            elif _is_dropped(change, name):
                yield f"{used}, which the patched sources no longer provide"
        # Upstream's version of a library has templates that ours lacks.
        elif special and names.is_library_code(name):
            yield f"{used}, and upstream's copy of it may hold the old {readable(special)}"


def _stale_kernels(change: Replacement, reach: Reach) -> Iterator[str]:
    """Find the old kernels that can still be launched. The join removes their GPU code."""
    for symbol in change.private:
        if symbol.kind == elf.FUNCTION and symbol.address in reach.launching:
            yield f"unchanged sources can launch the old kernel {readable(symbol.name)}"


def _is_dropped(change: Replacement, name: str) -> bool:
    """Say whether the patches took out a symbol, of which no other source may have a copy."""
    is_engines = not names.is_library_code(name) and not names.is_local_static(name)
    return is_engines and name in change.was_defined and name not in change.defined


def _doubled_variables(change: Replacement, reach: Reach) -> Iterator[str]:
    """Find the variables of which old code might see an old copy."""
    for name, theirs in change.variables.items():
        own = change.defined.get(name)
        # Code does not name a thread's variables by their address, so a use must be assumed.
        is_used = theirs.kind == elf.THREAD_LOCAL or theirs.address in reach.reached
        if own and name not in change.merged:
            # Code can also reach one from an address beside it, as in `table[index - 1]`.
            is_used |= own.is_strong and name not in change.library.exported
            if is_used and (own.is_mutable or own.is_strong):
                yield f"old and new code would each have their own {readable(name)}"
        # Where a strong one is surely used, `_removed_but_used` has the better message.
        is_unsure = name not in change.was_strong or theirs.kind == elf.THREAD_LOCAL
        if is_used and is_unsure and _is_dropped(change, name):
            yield f"unchanged sources may use {readable(name)}, which the patches drop"


def _compared(change: Replacement) -> list[Symbol]:
    """List upstream's functions whose address the objects take, and would find to be another."""
    # The loader gives the objects upstream's own address for a function, unless it is hidden.
    hidden = {name for name, symbol in change.undefined.items() if symbol.is_hidden}
    apart = (change.addressed - change.merged) & (change.defined.keys() | hidden)
    return [change.library.shared[name] for name in sorted(apart)]


def _doubled_addresses(compared: list[Symbol], reach: Reach) -> Iterator[str]:
    """Find the functions whose old and new pointers would compare unequal."""
    for symbol in compared:
        if symbol.address in reach.addressed:
            yield f"old and new code would see two addresses for {readable(symbol.name)}"


def _removed_but_used(change: Replacement, reach: Reach) -> Iterator[str]:
    """Find the removed functions and variables that some code still needs."""
    for name in sorted(change.was_strong - change.defined.keys()):
        theirs = change.library.shared.get(name)
        if name in change.undefined or (theirs and theirs.address in reach.reached):
            yield (
                f"{readable(name)} is still used, and the patched sources no longer define it in "
                "that form. Make its definition, its declaration and its uses agree"
            )
