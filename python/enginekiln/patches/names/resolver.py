"""Resolves what a module's import needs against its package, and says what is sure to fail."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import NamedTuple

from enginekiln.patches.names import dynamic
from enginekiln.patches.names.outline import STAR, Use
from enginekiln.patches.names.package import Module, Package

# What Python itself puts into a module.
_GIVEN = {*dir(ModuleType), "__file__", "__path__", "__cached__", "__builtins__", "__loader__"}
_GIVEN |= {"__name__", "__package__", "__spec__", "__annotations__", "__annotate__"}
_END = sys.maxsize  # The step after a module's last one.


class Missing(NamedTuple):
    """A module that does not exist, or a name that a module does not have."""

    module: str
    name: str = ""
    is_circular: bool = False  # The module binds the name, but only after it imports its user.


class Resolver:
    """Looks names up in `package`. `upstream` is that package before any patch."""

    def __init__(self, package: Package, upstream: Package) -> None:
        self._package, self._upstream = package, upstream
        self._reflection = cache(dynamic.reflection_of)
        self._is_supplied = cache(self._search_for_supplier)

    def failures(self, module: Module, uses: Iterable[Use]) -> Iterator[tuple[Use, Missing]]:
        """Yield those of a module's uses that are sure to fail, each with what it lacks."""
        for use in uses:
            if not (missing := self._first_missing(module, use)):
                continue
            is_rebound = use.variable and self._reflection(module).may_bind(use.variable)
            if not is_rebound and not self._is_supplied(missing):
                yield use, missing

    def _first_missing(self, user: Module, use: Use) -> Missing | None:
        module_name, names = use.reference
        if module_name.startswith("."):  # A relative import that leaves the top-level package.
            return Missing(module_name)
        if not (module := self._package.find(module_name)):
            return self._missing_module(module_name)
        if names == (STAR,):
            lacking = (name for name in module.exports or () if not self._may_have(module, name))
            return next((Missing(module_name, name) for name in lacking), None)
        for name in names:
            before = use.step if module is user else _END
            # A module's `__getattr__` does not serve its own global names.
            is_global = module is user and names == (use.variable,)
            if self._binds(module, name, before, by_getattr=not is_global):
                is_circular = module is not user and self._is_circular(user, use, module)
                return Missing(module_name, name, is_circular=True) if is_circular else None
            if not (inner := self._package.find(f"{module.name}.{name}")):
                return None if self._is_open(module, name) else Missing(module.name, name)
            module = inner
        return None

    def _missing_module(self, name: str) -> Missing | None:
        """Return the first part of a dotted name that is sure not to exist, if there is one."""
        while (above := name.rpartition(".")[0]) and not self._package.find(above):
            name = above
        parent = self._package.find(above) if above else None
        return Missing(name) if parent and not self._is_open(parent, "") else None

    def _is_open(self, module: Module, name: str) -> bool:
        """Say whether a module may get a name from its own code, or from another wheel.

        An empty name stands for any submodule.
        """
        parts = module.name.split(".")
        chain = (self._package.find(".".join(parts[: at + 1])) for at in range(len(parts)))
        # Several wheels can share a namespace package, such as `nvidia`.
        is_shared = not any(each and each.path for each in chain)
        may_be_submodule = module.is_package or not name
        if is_shared or (may_be_submodule and dynamic.registers_modules(module)):
            return True
        return self._reflection(module).may_bind(name)

    def _binds(
        self,
        module: Module,
        name: str,
        before: int = _END,
        by_getattr: bool = True,
        seen: frozenset[str] = frozenset(),
    ) -> bool:
        """Say whether a top-level statement before the step `before` may give a module `name`."""
        if name in _GIVEN or not (outline := module.outline):
            return True
        wanted = [name, "__getattr__"] if by_getattr else [name]
        if any(outline.bound.get(each, _END) < before for each in wanted):
            return True
        stars = [star for star, step in outline.stars.items() if step < before and star not in seen]
        return any(self._star_gives(star, name, seen | {star}) for star in stars)

    def _star_gives(self, star: str, name: str, seen: frozenset[str]) -> bool:
        if not (module := self._package.find(star)):
            return True
        if module.exports is not None:
            return name in module.exports or "__getattr__" in module.exports
        return self._may_have(module, name, seen)

    def _may_have(self, module: Module, name: str, seen: frozenset[str] = frozenset()) -> bool:
        if self._binds(module, name, seen=seen) or self._package.find(f"{module.name}.{name}"):
            return True
        return self._is_open(module, name)

    def _is_circular(self, user: Module, use: Use, other: Module) -> bool:
        """Say whether two modules each import a name from the other, before they bind their own.

        That fails whichever of them is imported first.
        """

        def is_too_early(needed: Use, module: Module, step: int) -> bool:
            """Say whether `needed` imports a name that `module` does not have yet at `step`."""
            name, names = needed.reference
            if needed.variable or name != module.name or names in ((), (STAR,)):
                return False
            if self._binds(module, names[0], step) or self._package.find(f"{name}.{names[0]}"):
                return False
            return not self._is_open(module, names[0])

        return any(
            is_too_early(back, user, use.step) and is_too_early(use, other, back.step)
            for back in (other.outline.uses if other.outline else ())
        )

    def _search_for_supplier(self, missing: Missing) -> bool:
        """Say whether code elsewhere in the package may supply what seems to be missing."""
        if missing.module.startswith("."):
            return False
        module = self._package.find(missing.module)
        if module and dynamic.may_set_name(self._package, module, missing.name):
            return True
        if module and not module.is_package:
            return False
        name = f"{missing.module}.{missing.name}" if module else missing.module
        return dynamic.may_add_module(self._package, name, bool(self._upstream.find(name)))
