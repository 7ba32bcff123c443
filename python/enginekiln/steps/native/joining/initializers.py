"""Puts upstream's remaining initializers and the new ones in the order of a whole link."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from enginekiln.steps.native.joining.library import Library, UnjoinableError
from enginekiln.steps.native.joining.objects import Initializer, ObjectFile


class NewInitializer(NamedTuple):
    """An initializer of a recompiled source."""

    source: str
    function: Initializer


# An address in upstream's library, or a function of ours.
Start = int | NewInitializer


def ordered_initializers(
    library: Library, objects: Mapping[str, ObjectFile], old: Collection[int], order: Sequence[str]
) -> list[Start]:
    """List all that must run at load. `old` are the replaced sources' functions.

    `order` has the patched sources as a whole compile would link them.
    """
    kept = [at for at in library.initializers if at not in old]
    new = [
        NewInitializer(s, each) for s in order if s in objects for each in objects[s].initializers()
    ]
    # Of two kernels with one host address, CUDA runs the first that was registered. So ours come
    # before every other, and take over the old addresses too.
    first: list[Start] = [each for each in new if each.function.registers_kernels]
    before: dict[int, list[Start]] = {place: [] for place in range(len(kept) + 1)}
    for each in new:
        if not each.function.registers_kernels:
            before[_place(library, kept, each.source, order)].append(each)
    merged = [start for place, at in enumerate(kept) for start in (*before[place], at)]
    return first + merged + before[len(kept)]


def _place(library: Library, kept: list[int], source: str, order: Sequence[str]) -> int:
    """Return how many of the kept initializers run before those of a source."""
    earlier, later = set(order[: order.index(source)]), set(order[order.index(source) :])
    # Initializers with a priority come before the C runtime's own, and all others after it.
    start = kept.index(library.startup) + 1 if library.startup in kept else 0
    places = range(start, len(kept))
    place = max((at + 1 for at in places if library.owners.get(kept[at]) in earlier), default=start)
    stop = next((at for at in places if library.owners.get(kept[at]) in later), len(kept))
    # The symbol table names no source for an initializer that is not private.
    shared = {symbol.address for symbol in library.shared.values()}
    if stop < place or shared.intersection(kept[place:stop]):
        raise UnjoinableError(f"the place of {source} among the initializers is not known")
    return place
