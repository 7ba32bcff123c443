"""Finds the imports that a series breaks, and the patch that is to blame for each.

An edit pays only for parsing the changed modules and those that they newly import. The rest of the
package is searched only if a module or a top-level name is gone.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from enginekiln.engines.engine import SITE, Engine
from enginekiln.patches.names.outline import STAR, Use
from enginekiln.patches.names.package import IMPORT_LIST, Module, Package, Reading, module_name
from enginekiln.patches.names.resolver import Missing, Resolver
from enginekiln.patches.patching import Files
from enginekiln.patches.series import Patch
from enginekiln.wheels.wheel import Wheel

_MAX_FAULTS = 10


class Fault(NamedTuple):
    """A line that is sure to fail when its module is imported."""

    path: str  # In the wheel.
    use: Use
    missing: Missing

    def __str__(self) -> str:
        module, name, is_circular = self.missing
        if is_circular:
            cause = f"imports {name} from {module}, which first imports this module in turn"
        elif not name:
            cause = f"imports {module}, which is not there"
        elif name == self.use.variable and module == module_name(self.path):
            cause = f"uses {name}, which is not defined at that point"
        else:
            verb = "uses" if self.use.variable else "imports"
            cause = f"{verb} {module}.{name}, which is not there"
        return f"{self.path}:{self.use.line} {cause}"


def find_faults(wheel: Wheel, changes: Files, python: str) -> list[Fault]:
    """List the first few faults that `changes` bring into a wheel, which `python` is to run.

    `changes` holds the files by their names in the wheel.
    """
    names = sorted({name for path in changes if (name := module_name(path))})
    lazy_annotations = tuple(map(int, python.split(".")[:2])) >= (3, 14)

    def faults(skims: bool) -> Iterator[Fault]:
        reading = Reading(lazy_annotations, skims)
        before, after = Package(wheel, {}, reading), Package(wheel, changes, reading)
        return _Comparison(before, after, names).faults()

    return list(islice(faults(skims=False), _MAX_FAULTS)) if any(faults(skims=True)) else []


class _Comparison:
    """Compares a package before and after a change to the modules that are named in `changed`."""

    def __init__(self, before: Package, after: Package, changed: list[str]) -> None:
        self._before, self._after = before, after
        self._changed = [name for name in changed if self._has_another_top_level(name)]
        self._old, self._new = Resolver(before, before), Resolver(after, before)

    def _has_another_top_level(self, name: str) -> bool:
        """Say whether a module has changed in more than the bodies of its functions."""
        old, new = self._before.find(name), self._after.find(name)
        return not (old and new and (old.path, old.skimmed) == (new.path, new.skimmed))

    def faults(self) -> Iterator[Fault]:
        """Yield one fault for each thing that a module needs and has lost."""
        reported = set[tuple[str, Missing]]()
        for module, uses in self._suspects():
            failures = list(self._new.failures(module, uses))
            if not failures or self._was_broken(module):
                continue
            for use, missing in failures:
                if (module.path, missing) not in reported:
                    reported.add((module.path, missing))
                    yield Fault(module.path, use, missing)

    def _suspects(self) -> Iterator[tuple[Module, list[Use]]]:
        """Yield each module that the change may have broken, with the uses that may now fail."""
        for name in self._changed:
            if module := self._after.find(name):
                # What upstream's version needs of other modules can fail only by a loss there.
                old = (use.reference for use in _uses(self._before.find(name)))
                known = {reference for reference in old if reference.module != name}
                yield module, [use for use in _uses(module) if use.reference not in known]
        pending = [loss for name in self._changed for loss in self._losses(name)]
        searched = set()
        while pending:
            owner, lost = loss = pending.pop(0)
            if loss in searched:
                continue
            searched.add(loss)
            for user in self._likely_users(owner, lost):
                yield user, [use for use in _uses(user) if _may_need(use, owner, lost)]
                if user.outline and owner in user.outline.stars:
                    pending.append((user.name, lost))

    def _losses(self, name: str) -> Iterator[tuple[str, frozenset[str]]]:
        """Yield each module that loses names or submodules by the change to the module `name`."""
        old, new = self._before.find(name), self._after.find(name)
        if old and new:
            had, has = _names(self._before, old), _names(self._after, new)
            lost = had - has
            # A star import loses what `__all__` drops, and fails if it lists an unbound name.
            if new.exports is not None and new.exports != old.exports:
                lost |= {*(old.exports or had)}.difference(new.exports) | ({*new.exports} - has)
            if lost:
                yield name, frozenset(lost)
        while old and not self._after.find(name) and "." in name:
            name, _, stem = name.rpartition(".")
            yield name, frozenset([stem])

    def _likely_users(self, owner: str, lost: frozenset[str]) -> Iterator[Module]:
        """Narrow the package down by its text, so that few modules have to be parsed."""
        stem = owner.rpartition(".")[2]
        name = r"\w+" if "__getattr__" in lost else f"(?:{'|'.join(sorted(lost))})"
        # What follows the module's name in an import of a lost name, or in its use as an attribute.
        rest = rf"\s+{IMPORT_LIST}(?:\b{name}\b|\*)|\.{name}\b"
        by_name = re.compile(rf"{stem}(?:{rest}|\s+as\s+(\w+)(?=(?s:.*)\1\.{name}\b))".encode())
        by_dots = re.compile(rf"from\s+\.*(?:{rest})".encode())
        for module in self._after.mentioning(stem):
            if by_name.search(module.source or b""):
                yield module
        for module in self._after.mentioning("from ."):
            if f"{module.name}.".startswith(f"{owner}.") and by_dots.search(module.source or b""):
                yield module

    def _was_broken(self, module: Module) -> bool:
        """Say whether a module still has one of its old faults, even if it has moved."""
        moved = [name for name in self._changed if not self._after.find(name)]
        names = [module.name] if self._before.find(module.name) else moved
        olds = filter(None, map(self._before.find, names))
        old = {missing for each in olds for _, missing in self._old.failures(each, _uses(each))}
        new = (missing for _, missing in self._new.failures(module, _uses(module)))
        return bool(old) and not old.isdisjoint(new)


def _uses(module: Module | None) -> list[Use]:
    return module.outline.uses if module and module.outline else []


def _may_need(use: Use, owner: str, lost: frozenset[str]) -> bool:
    """Say whether a use may reach a name that the module `owner` has lost."""
    module, names = use.reference
    words = {*module.split("."), *names}
    is_any = STAR in names or "__getattr__" in lost
    return not lost.isdisjoint(words) or (is_any and owner.rpartition(".")[2] in words)


def _names(package: Package, module: Module, seen: frozenset[str] = frozenset()) -> set[str]:
    """Collect the names that a module binds, with those from its star imports in the package."""
    if not (outline := module.outline):
        return set()
    stars = filter(None, map(package.find, outline.stars.keys() - seen))
    inner = (star.exports or _names(package, star, seen | {star.name}) for star in stars)
    return set(outline.bound).union(*inner)


def refusals(faults: Sequence[Fault], patches: Sequence[Patch], engine: Engine) -> dict[int, str]:
    """Write a message for each patch that is to blame for some faults, by that patch's index."""
    lines: dict[int, str] = {}
    for fault in faults:
        at = _blame(fault, patches, engine)
        lines[at] = lines.get(at, "") + f"\n  {fault}"
    return {
        at: f"{patches[at].source} fits, but leaves a module that cannot be imported:{text}\n"
        "Correct the patch for this release, or add the patch that it depends on."
        for at, text in lines.items()
    }


def _blame(fault: Fault, patches: Sequence[Patch], engine: Engine) -> int:
    """Return the index of the last patch that edits what a fault is about.

    A patch ranks first by whether it changes one of the fault's modules, and then by whether it
    removes that module, or adds or removes a line with the missing name.
    """
    module, name, _ = fault.missing
    word = re.compile(rf"\b{name or module.rpartition('.')[2]}\b")
    involved = {module_name(fault.path), module, f"{module}.{name}"}

    def is_involved(path: str) -> bool:
        return module_name(engine.tree_path(path).removeprefix(SITE)) in involved

    def rank(at: int) -> tuple[bool, bool, int]:
        files = [file for file in patches[at].diff.files if any(map(is_involved, file.paths))]
        lines = (line for file in files for hunk in file.hunks for line in hunk.lines)
        has_name = any(line[0] != " " and word.search(line) for line in lines)
        return bool(files), has_name or any(file.old not in (None, file.new) for file in files), at

    return max(range(len(patches)), key=rank)
