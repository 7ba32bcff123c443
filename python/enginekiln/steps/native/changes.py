"""Finds the native sources that a series or a fork changes, and chooses how to compile them.

A few changed sources are compiled, to be joined to upstream's library. Where the build files rule
that out, the whole extension is compiled. Where neither works, the patch is refused.
"""

from collections.abc import Collection
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Role, is_cmake_source
from enginekiln.engines.external import EXTERNALS
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import Archs
from enginekiln.patches.patching import PatchedTree
from enginekiln.steps.native.cmake import CMakeError, Tools, is_build_file
from enginekiln.steps.native.cmake_targets import (
    AlsoRead,
    CMakeTargets,
    ExternalProject,
    native_sources,
)
from enginekiln.steps.native.configuration import LIBRARIES
from enginekiln.steps.native.includes import IncludeScanner
from enginekiln.wheels.manifest import Rebuilt

_ENDING = "Upstream's binary would be older than the patch, so remove that file's hunks."
_REORDERED = "the order of its sources changes"


class Extension(NamedTuple):
    """An extension module of the wheel, and whether all of it can be compiled."""

    name: str
    sources: int
    obstacle: str | None  # Why it cannot be compiled whole.
    missing: list[ExternalProject]  # What it would lack if it were compiled whole.


class NativeChanges(NamedTuple):
    """The extensions before and after the patches, and what must be rebuilt."""

    stock: CMakeTargets
    patched: CMakeTargets
    tools: Tools
    extensions: list[Extension]  # As the patches leave them.
    rebuilt: dict[str, Rebuilt]
    # For each changed file, the extensions that it goes into, with the sources that it reaches.
    users: dict[str, list[Rebuilt]]
    refusals: dict[str, str]  # For each changed file that cannot reach a binary, why.
    unused: set[str]  # Those of them that are new, and that no extension lists or includes.
    blocked: dict[str, str]  # Why each refused file that goes into a binary cannot be compiled.


def library_path(base: SourceTree, extension: str) -> str:
    """Return the path of an extension's library in the wheel."""
    folders = (base.engine.package, *(each.installed_in for each in EXTERNALS))
    paths = [f"{folder}/{extension}.abi3.so" for folder in folders]
    return next(filter(base.wheel.__contains__, paths), paths[0])


def reaches_cuda(touched: Collection[str], tree: PatchedTree) -> bool:
    """Say whether a changed file is part of the CUDA build, directly or as a header."""
    role = tree.source.engine.role
    if any(role(path) is not Role.OTHER_DEVICE for path in touched):
        return True
    sources = native_sources(tree)
    scanner = IncludeScanner(sources)
    ours = (path for path in sources if role(path) is not Role.OTHER_DEVICE)
    return any(not scanner.includes(path, ["csrc"]).files.isdisjoint(touched) for path in ours)


def _targets(
    tree: PatchedTree, tools: Tools, also_read: AlsoRead, archs: Archs
) -> list[CMakeTargets]:
    """Configure the stock and the patched build, and blame a patch only for the second."""
    found, stock = [], PatchedTree(tree.source)
    stock.changes.update(tree.source.compiled_from)
    try:
        for each in (stock, tree):
            found.append(CMakeTargets(native_sources(each), tools, also_read, archs))
    except CMakeError as error:
        if found:
            fix = "Correct the patch that changes them."
            if not any(map(is_build_file, filter(is_cmake_source, tree.changes))):
                fix = "Correct the source tree, or give --binaries a wheel that was built from it."
            raise InputError(f"CMake cannot read the build files:\n{error}\n{fix}") from None
        raise InputError(
            f"{tree.source} would have to be compiled, and enginekiln cannot run its own build "
            f"files:\n{error}\nLeave out the changes to C++ and CUDA, or take a later release."
        ) from None
    return found


def find_changes(
    touched: Collection[str], tree: PatchedTree, tools: Tools, also_read: AlsoRead, archs: Archs
) -> NativeChanges:
    """Compare the stock and the patched build, and trace each changed file to its extensions."""
    base = tree.source
    stock, patched = _targets(tree, tools, also_read, archs)
    changes = NativeChanges(stock, patched, tools, [], {}, {}, {}, set(), {})
    obstacles = {}
    for name, sources in patched.extensions.items():
        if library_path(base, name) in base.wheel and name in stock.extensions:
            whole = patched.obstacle(sources.values())
            extension = Extension(name, len(sources), whole, patched.external_projects(name))
            changes.extensions.append(extension)
            if rebuilt := _rebuilt(changes, extension):
                changes.rebuilt[name] = rebuilt
            obstacles[name] = _obstacle(changes, extension)
    external = stock.external_inputs() | patched.external_inputs()
    for path in touched:
        reached = {e.name: _reached(changes, e.name, path) for e in changes.extensions}
        users = {name: sources for name, sources in reached.items() if sources is not None}
        blocked = [(name, obstacles[name]) for name in users if obstacles[name]]
        if path in external:
            blocked.append((external[path], "its other sources are in another repository"))
        if base.engine.role(path) is Role.OTHER_DEVICE and not any(users.values()):
            continue
        if path in base.compiled_from and stock.written.get(path) == patched.written.get(path):
            changes.users[path] = []  # A patch has undone the fork's change.
        elif blocked:
            changes.blocked[path] = f"{blocked[0][0]}. That cannot be compiled: {blocked[0][1]}"
            changes.refusals[path] = (
                f"changes {path}, which goes into {changes.blocked[path]}. {_ENDING}"
            )
        elif users:
            changes.users[path] = [
                rebuilt.only(sources)
                for name, sources in users.items()
                if sources and (rebuilt := changes.rebuilt[name])
            ]
        elif path not in stock.files:
            changes.unused.add(path)
            changes.refusals[path] = f"adds {path}, which " + (
                "no extension lists. Add it to CMakeLists.txt."
                if path.endswith((".cu", ".cpp"))
                else "no source includes. Remove that file's hunks."
            )
        else:
            # Not left out: the file may be in an extension that the derivation missed.
            changes.refusals[path] = (
                f"changes {path}, which goes into none of the extensions that the build files "
                "describe for CUDA. Remove that file's hunks."
            )
    return changes


def _differs(
    changes: NativeChanges, extension: str, path: str, by_build_files: bool = False
) -> bool:
    """Say whether a source's command, or a file that it reads, differs after the patches.

    With `by_build_files`, only the files that the build generates count.
    """
    stock, patched = changes.stock, changes.patched
    old, new = (targets.extensions[extension].get(path) for targets in (stock, patched))
    if not (old and new and old.command == new.command):
        return True
    if new.includes.needs_cutlass and stock.cutlass_of(path) != patched.cutlass_of(path):
        return True
    read = old.includes.files | new.includes.files
    if by_build_files:
        read &= {*stock.configuration.generated, *patched.configuration.generated}
    return any(stock.files.get(file) != patched.files.get(file) for file in read)


def _rebuilt(changes: NativeChanges, extension: Extension) -> Rebuilt | None:
    """Choose between joining and a whole compile, or return None if nothing changed."""
    name = extension.name
    old, new = changes.stock.extensions[name], changes.patched.extensions[name]
    stale = [path for path in new if _differs(changes, name, path)]
    removed = [path for path in old if path not in new]
    kept = [path for path in new if path not in stale]
    is_reordered = kept != [path for path in old if path in kept]
    if not (stale or removed or is_reordered):
        return None
    reason = ""
    options = {option for path in stale for option in new[path].command.options}
    if len(stale) == len(new) and not extension.missing:
        reason = "every source of it changes"
    elif options & {"-rdc=true", "-dc", "--relocatable-device-code=true", "-flto"}:
        reason = "its sources are compiled to be linked with each other"
    elif is_reordered:
        reason, stale = _REORDERED, list(new)
    elif obstacle := changes.stock.obstacle(old[p] for p in (*stale, *removed) if p in old):
        reason = f"without the patches, {obstacle}"
    return Rebuilt(name, "whole" if reason else "joined", reason, stale, removed)


def _obstacle(changes: NativeChanges, extension: Extension) -> str | None:
    """Say why an extension cannot be rebuilt in the chosen way, or return None if it can."""
    name, stock, patched = extension.name, changes.stock, changes.patched
    linked = set(patched.configuration.linked[name]) - set(stock.configuration.linked[name])
    if unknown := sorted(linked - LIBRARIES.keys()):
        return f"it is linked with {unknown[0]}, which enginekiln cannot do"
    if not (rebuilt := changes.rebuilt.get(name)):
        return None
    if rebuilt.way == "joined":
        return patched.obstacle(patched.extensions[name][path] for path in rebuilt.sources)
    if extension.obstacle:
        return f"all of it would have to be, because {rebuilt.reason}, and {extension.obstacle}"
    return None


def _reached(changes: NativeChanges, extension: str, path: str) -> set[str] | None:
    """Return the changed sources that read a file, or None if the extension does not use it."""
    sides, rebuilt = (changes.stock, changes.patched), changes.rebuilt.get(extension)
    stale = {*rebuilt.sources, *rebuilt.removed} if rebuilt else set()
    every = [source for targets in sides for source in targets.extensions[extension].values()]
    if readers := {source.command.source for source in every if path in source.includes.files}:
        return readers & stale
    if any(path in targets.build_files_of(extension) for targets in sides):
        changed = {source for source in stale if _differs(changes, extension, source, True)}
        # A new order of the sources changes no command.
        return changed or (stale if rebuilt and rebuilt.reason == _REORDERED else set())
    return None
