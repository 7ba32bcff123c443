"""Holds the three things that a join is decided from.

They are upstream's library, what the replaced sources defined before the patches, and the objects
that the patched sources compile to.
"""

from collections.abc import Mapping, Sequence

from enginekiln.gpu import elf
from enginekiln.steps.native.joining import names
from enginekiln.steps.native.joining.library import Library
from enginekiln.steps.native.joining.objects import Definition, ObjectFile
from enginekiln.steps.native.joining.stock_source import StockSource

_LINKERS_OWN = {"__dso_handle", "_GLOBAL_OFFSET_TABLE_"}


class Replacement:
    """Some sources of upstream's library, and the objects that take their place."""

    def __init__(
        self,
        library: Library,
        replaced: Sequence[str],
        stock: StockSource,
        objects: Mapping[str, ObjectFile],
    ) -> None:
        self.library, self.stock, self.objects = library, stock, objects
        self.was_strong, self.was_defined = set(stock.strong), set(stock.emitted)
        # What the objects define, where (aliases have one place), and what they still need.
        self.defined = dict[str, Definition]()
        self.places = dict[str, tuple[str, int, int]]()
        for source, each in objects.items():
            for name, own in each.defined.items():
                if own.is_strong or name not in self.defined:
                    self.defined[name] = own
                    self.places[name] = source, own.symbol.section, own.symbol.address
        self.undefined = {
            name: symbol
            for each in objects.values()
            for name, symbol in each.undefined.items()
            if name not in self.defined and name not in _LINKERS_OWN
        }
        # Upstream's symbols: those private to the replaced sources, the other functions that
        # those sources may have contributed, and the variables that they define or defined.
        self.private = [symbol for own in replaced for symbol in library.private.get(own, [])]
        self.suspects = library.shared_functions_of(replaced)
        self.variables = {
            name: symbol
            for name in sorted(self.was_defined | self.defined.keys())
            if (symbol := library.shared.get(name)) and symbol.kind != elf.FUNCTION
            if not name.startswith("DW.ref.")
        }
        self.addressed = self._addressed()
        # For these, the loader gives upstream's code our copy in place of its own.
        by_name = {pointer.name for pointer in library.pointers.values()}
        self.merged = set(filter(self.exports, by_name & {*self.variables, *self.addressed}))

    def _addressed(self) -> set[str]:
        """Name the engine's functions whose address the objects take, and so might compare."""
        taken = {name for each in self.objects.values() for name in each.addressed()}
        # The glue registers a kernel under both of its addresses.
        taken -= {name for each in self.objects.values() for name in each.kernels()}
        return {
            name
            for name in taken & self.library.shared.keys()
            if self.library.shared[name].kind == elf.FUNCTION
            if not (names.is_library_code(name) or names.is_special(name))
        }

    def exports(self, name: str) -> bool:
        """Say whether our library exports a symbol: a new function, or what must be one only."""
        if not (own := self.defined.get(name)) or own.symbol.is_hidden:
            return False
        is_new = own.is_strong and name not in self.library.exported
        return is_new or not own.is_function or name in self.addressed
