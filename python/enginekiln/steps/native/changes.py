"""Finds the native sources that a series or a fork changes, and chooses how to compile them.

A few changed sources are compiled, to be joined to upstream's library. Where the build files rule
that out, the whole extension is compiled. Where neither works, the patch is refused.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Role, is_cmake_source
from enginekiln.engines.external import SUBPROJECTS
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import Archs
from enginekiln.gpu.elf import is_library
from enginekiln.patches.patching import PatchedTree
from enginekiln.steps.native import prototypes
from enginekiln.steps.native.cmake import CMakeError, Tools, is_build_file
from enginekiln.steps.native.cmake_targets import (
    SHARED_FOLDERS,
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
_STRIPPED = "upstream's binary has no symbol table"
_ONE_PYTHON = "it is a module for one version of Python"
# The macros with which vLLM turns its own kernels on, as in -DENABLE_SCALED_MM_SM90=1.
_OWN_SWITCH = re.compile(r"-D(ENABLE|VLLM)_")


class Extension(NamedTuple):
    """An extension module of the wheel, and whether all of it can be compiled."""

    name: str
    path: str  # Of its library in the wheel.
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


def library_path(base: SourceTree, stock: CMakeTargets, extension: str) -> str | None:
    """Return the path of an extension's library, if the wheel has one."""
    folders = (base.engine.package, *(each.installed_in for each in SUBPROJECTS))
    paths = [f"{folder}/{extension}.abi3.so" for folder in folders]
    if stem := stock.configuration.installed.get(extension):
        paths += [n for n in base.wheel.names if n.startswith(f"{stem}.") and is_library(n)]
    return next(filter(base.wheel.__contains__, paths), None)


def _has_stable_abi(library: str) -> bool:
    return ".abi3." in library


def reaches_cuda(touched: Collection[str], tree: PatchedTree) -> bool:
    """Say whether a changed file is part of the CUDA build, directly or as a header."""
    role = tree.source.engine.role
    if any(role(path) is not Role.OTHER_DEVICE for path in touched):
        return True
    sources = native_sources(tree)
    scanner = IncludeScanner(sources)
    ours = (path for path in sources if role(path) is not Role.OTHER_DEVICE)
    return any(scanner.includes(path, SHARED_FOLDERS).files.intersection(touched) for path in ours)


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
    _require_same_layout(stock, patched)
    _require_same_external_flags(stock, patched)
    _require_same_unsupported_settings(stock, patched)
    changes = NativeChanges(stock, patched, tools, [], {}, {}, {}, set(), {})
    obstacles = {}
    for name, sources in patched.extensions.items():
        if name in stock.extensions and (library := library_path(base, stock, name)):
            whole = patched.obstacle(sources.values()) if _has_stable_abi(library) else _ONE_PYTHON
            missing = patched.external_projects(name)
            changes.extensions.append(
                extension := Extension(name, library, len(sources), whole, missing)
            )
            if rebuilt := _rebuilt(changes, extension, base.engine.is_stripped):
                changes.rebuilt[name] = rebuilt
            obstacles[name] = _obstacle(changes, extension)
    external = _external_users(stock, patched, touched)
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


def _require_same_layout(stock: CMakeTargets, patched: CMakeTargets) -> None:
    """Refuse build files that fetch or install other things, which the wheel would not follow."""
    old, new = stock.configuration, patched.configuration
    if changed := old.fetched.items() ^ new.fetched.items():
        raise InputError(
            f"the build files fetch {min(changed)[0]} in another way, and enginekiln takes it as "
            "the release has it. Remove that change."
        )
    if moved := [name for name, at in new.installed.items() if old.installed.get(name, at) != at]:
        raise InputError(
            f"the build files install {moved[0]} under another name, and enginekiln keeps the "
            "release's. Remove that change."
        )


def _require_same_external_flags(stock: CMakeTargets, patched: CMakeTargets) -> None:
    """Refuse flags that upstream's build would also give to code that we cannot compile."""
    old, new = stock.configuration.external_flags, patched.configuration.external_flags
    changed = {flag for path in old.keys() & new.keys() for flag in {*old[path]} ^ {*new[path]}}
    if flags := sorted(flag for flag in changed if not _OWN_SWITCH.match(flag)):
        raise InputError(
            f"the build files change {' '.join(flags)} for the whole project. That includes the "
            "libraries from other repositories, such as FlashMLA, which enginekiln cannot compile. "
            "Set flags only where they are needed, with target_compile_options or "
            "set_source_files_properties."
        )


def _require_same_unsupported_settings(stock: CMakeTargets, patched: CMakeTargets) -> None:
    """Refuse a change to a CMake setting that we do not turn into compiler or linker options."""
    old, new = stock.configuration.unsupported_settings, patched.configuration.unsupported_settings
    for name in sorted(old.keys() & new.keys()):
        if changed := {setting.partition("=")[0] for setting in {*old[name]} ^ {*new[name]}}:
            raise InputError(
                f"the build files change {', '.join(sorted(changed))} for {name}, and "
                "enginekiln does not apply such settings. Remove that change, or give the "
                "compiler's own options with target_compile_options."
            )


def _external_users(
    stock: CMakeTargets, patched: CMakeTargets, touched: Collection[str]
) -> dict[str, str]:
    """Map each changed file that matters to an extension from another repository to its name."""
    users = {}
    for side in (stock, patched):
        for project, files in side.external_inputs().items():
            for path in files.intersection(touched):
                reader = b"".join(side.files.get(file, b"") for file in files - {path})
                old, new = (each.files.get(path, b"") for each in (stock, patched))
                if not path.endswith(".h") or prototypes.differs_for(reader, old, new):
                    users[path] = project
    return users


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


def _rebuilt(changes: NativeChanges, extension: Extension, is_stripped: bool) -> Rebuilt | None:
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
    if is_reordered:
        reason, stale = _REORDERED, list(new)
    elif is_stripped:
        reason = _STRIPPED
    elif len(stale) == len(new) and not extension.missing:
        reason = "every source of it changes"
    elif options & {"-rdc=true", "-dc", "--relocatable-device-code=true", "-flto"}:
        reason = "its sources are compiled to be linked with each other"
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
    if not _has_stable_abi(extension.path):
        return _ONE_PYTHON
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
