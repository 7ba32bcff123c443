"""Which sources a series makes stale, and by which way each gets into the wheel."""

from collections.abc import Collection
from typing import NamedTuple

from enginekiln.engines.engine import Role
from enginekiln.engines.source import SourceTree
from enginekiln.patches.patching import PatchedTree
from enginekiln.steps.native.cmake import Tools
from enginekiln.steps.native.includes import Scanner
from enginekiln.steps.native.joining.library import Library, UnjoinableError
from enginekiln.steps.native.recipe import LIBRARIES
from enginekiln.steps.native.survey import Part, Survey, native_sources
from enginekiln.wheels.manifest import Rebuilt

_ENDING = "Upstream's binary would be older than the patch, so remove that file's hunks."


class Extension(NamedTuple):
    name: str
    sources: int
    obstacle: str | None  # Why it cannot be compiled whole.
    lacks: list[Part]  # If it is.


class Choice(NamedTuple):
    stock: Survey
    patched: Survey
    tools: Tools
    extensions: list[Extension]  # As the patches leave them.
    rebuilt: dict[str, Rebuilt]
    # For each changed file, the extensions that it goes into, with the sources that it reaches.
    users: dict[str, list[Rebuilt]]
    refusals: dict[str, str]  # For each changed file that cannot reach a binary, why.


def library_path(base: SourceTree, extension: str) -> str:
    return f"{base.engine.package}/{extension}.abi3.so"


def reaches_cuda(touched: Collection[str], tree: PatchedTree) -> bool:
    """Whether one of these files is, or is included by, one that is not for another device."""
    role = tree.source.engine.role
    if any(role(path) is not Role.OTHER_DEVICE for path in touched):
        return True
    sources = native_sources(tree)
    scanner = Scanner(sources)
    ours = (path for path in sources if role(path) is not Role.OTHER_DEVICE)
    return any(not scanner.closure(path, ["csrc"]).files.isdisjoint(touched) for path in ours)


def choose(touched: Collection[str], tree: PatchedTree, tools: Tools) -> Choice:
    base = tree.source
    stock, patched = (Survey(native_sources(t), tools) for t in (PatchedTree(base), tree))
    chosen = Choice(stock, patched, tools, [], {}, {}, {})
    obstacles = {}
    for name, sources in patched.extensions.items():
        if library_path(base, name) in base.wheel and name in stock.extensions:
            whole = patched.obstacle(sources.values())
            chosen.extensions.append(Extension(name, len(sources), whole, patched.parts(name)))
            if rebuilt := _rebuilt(chosen, chosen.extensions[-1], base):
                chosen.rebuilt[name] = rebuilt
            obstacles[name] = _obstacle(chosen, chosen.extensions[-1])
    external = stock.external_inputs() | patched.external_inputs()
    for path in touched:
        reached = {e.name: _reached(chosen, e.name, path) for e in chosen.extensions}
        users = {name: sources for name, sources in reached.items() if sources is not None}
        blocked = [(name, obstacles[name]) for name in users if obstacles[name]]
        if path in external:
            blocked.append((external[path], "its other sources are in another repository"))
        if base.engine.role(path) is Role.OTHER_DEVICE and not any(users.values()):
            continue
        if blocked:
            chosen.refusals[path] = (
                f"changes {path}, which goes into {blocked[0][0]}. That cannot be compiled: "
                f"{blocked[0][1]}. {_ENDING}"
            )
        elif users:
            chosen.users[path] = [
                rebuilt.only(sources)
                for name, sources in users.items()
                if sources and (rebuilt := chosen.rebuilt[name])
            ]
        elif path not in stock.files and path.endswith((".cu", ".cpp")):
            chosen.refusals[path] = (
                f"adds {path}, which no extension lists. Add it to CMakeLists.txt."
            )
        else:
            # Not left out: the file may be in an extension that the derivation missed.
            chosen.refusals[path] = (
                f"changes {path}, which goes into none of the extensions that the build files "
                "describe for CUDA. Remove that file's hunks."
            )
    return chosen


def _differs(chosen: Choice, extension: str, path: str, by_build_files: bool = False) -> bool:
    stock, patched = chosen.stock, chosen.patched
    old, new = (survey.extensions[extension].get(path) for survey in (stock, patched))
    if not (old and new and old.unit == new.unit):
        return True
    if new.closure.needs_cutlass and stock.recipe.cutlass != patched.recipe.cutlass:
        return True
    read = old.closure.files | new.closure.files
    if by_build_files:
        read &= {*stock.recipe.generated, *patched.recipe.generated}
    return any(stock.files.get(file) != patched.files.get(file) for file in read)


def _rebuilt(chosen: Choice, extension: Extension, base: SourceTree) -> Rebuilt | None:
    name = extension.name
    old, new = chosen.stock.extensions[name], chosen.patched.extensions[name]
    stale = [path for path in new if _differs(chosen, name, path)]
    removed = [path for path in old if path not in new]
    if not stale and not removed:
        return None
    reason = ""
    options = {option for path in stale for option in new[path].unit.options}
    if len(stale) == len(new) and not extension.lacks:
        reason = "every source of it changes"
    elif options & {"-rdc=true", "-dc", "--relocatable-device-code=true", "-flto"}:
        reason = "its sources are compiled to be linked with each other"
    else:
        try:
            Library(base.wheel.read(library_path(base, name)), name, chosen.tools.cpu, list(old))
        except UnjoinableError as error:
            reason = str(error)
    return Rebuilt(name, "whole" if reason else "joined", reason, stale, removed)


def _obstacle(chosen: Choice, extension: Extension) -> str | None:
    name = extension.name
    linked = set(chosen.patched.recipe.linked[name]) - set(chosen.stock.recipe.linked[name])
    if unknown := sorted(linked - LIBRARIES.keys()):
        return f"it is linked with {unknown[0]}, which enginekiln cannot do"
    if not (rebuilt := chosen.rebuilt.get(name)):
        return None
    if rebuilt.way == "joined":
        return chosen.patched.obstacle(
            map(chosen.patched.extensions[name].__getitem__, rebuilt.sources)
        )
    lacking = next((f"it would be {part}" for part in extension.lacks), None)
    if cause := extension.obstacle or lacking:
        return f"all of it would have to be, because {rebuilt.reason}, and {cause}"
    return None


def _reached(chosen: Choice, extension: str, path: str) -> set[str] | None:
    """The stale sources that a file reaches. None if the extension does not read it."""
    surveys, rebuilt = (chosen.stock, chosen.patched), chosen.rebuilt.get(extension)
    stale = {*rebuilt.sources, *rebuilt.removed} if rebuilt else set()
    every = [source for survey in surveys for source in survey.extensions[extension].values()]
    if readers := {source.unit.source for source in every if path in source.closure.files}:
        return readers & stale
    if any(path in survey.steering(extension) for survey in surveys):
        return {source for source in stale if _differs(chosen, extension, source, True)}
    return None
