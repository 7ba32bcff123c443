"""Makes an unpatched wheel of a fork, from the fork's Python files and a release's binaries.

This lets a user patch a fork or a commit without building it. Where the tree's C++ or CUDA sources
differ from those of the binaries, both versions are kept, so that the plan can compile the changes.
"""

import ast
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import tomllib

from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.base.text import decode_saved
from enginekiln.engines import engine_of, guard
from enginekiln.engines.engine import SITE, Engine, Role, is_cmake_source
from enginekiln.engines.sdist import external_members, index_sdist
from enginekiln.engines.source import SDIST_PIN, File, SourceTree, compiled_from_members
from enginekiln.fetch.pin import ANCESTRY
from enginekiln.fetch.source_tree import OMITTED
from enginekiln.gpu.elf import is_library
from enginekiln.lanes.omissions import unchanged_omissions
from enginekiln.lanes.versions import doubt_about_sources
from enginekiln.patches import requirements
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.wheels import ancestry
from enginekiln.wheels.archive import Archive, Member, write_archive
from enginekiln.wheels.binaries import backend_of_wheel
from enginekiln.wheels.manifest import Requirements, Upstream
from enginekiln.wheels.wheel import Recorded, Wheel, rewrite

SOURCES = "sources.zip"
_MAX_PATHS_SHOWN = 20
_COMPILED = (Role.NATIVE, Role.OTHER_DEVICE)
# The arguments of `setup()` that decide what a wheel requires or installs beside its package.
_SETUP_ARGUMENTS = ("install_requires", "entry_points", "scripts", "py_modules", "data_files")


def overlay_source(
    binaries: Path,
    built_from: Path,
    source: Path,
    version: str,
    folder: Path,
    externals: Mapping[str, Path],
) -> None:
    """Write the combined wheel, and the tree's files as `SOURCES`, into `folder`.

    `binaries` is the release's wheel, and `built_from` its sdist or a zip of its source tree.
    `externals` has the zips of other repositories, by name.
    """
    with ExitStack() as stack:
        if not built_from.name.endswith(".zip"):
            indexed = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sdist.zip")
            index_sdist(built_from, indexed)
            built_from = indexed
        wheel = stack.enter_context(Wheel(binaries))
        engine = engine_of(wheel)
        upstream, fork = (stack.enter_context(Archive(path)) for path in (built_from, source))
        old, new = _files(upstream, engine), _files(fork, engine)
        new |= unchanged_omissions(wheel, engine, upstream, fork, old)
        # Only a known engine is sure to have an `__init__.py`, by which to tell its tree.
        if engine.is_pruned and guard.init_path(engine) not in new:
            raise InputError(
                f"the source tree has no {engine.repository_path(guard.init_path(engine))}, so "
                f"{binaries.name} does not belong to it. Give --binaries a release of its package."
            )
        differing = [path for path in sorted({*old, *new}) if old.get(path) != new.get(path)]
        needs = _requirements(wheel, old, new) if _reads_requirements(wheel, differing) else {}
        native = [p for p in differing if engine.role(p) in _COMPILED and not p.endswith(".md")]
        _require_compilable(wheel, engine, native, "CMakeLists.txt" in old.keys() & new.keys())
        # A packaging file that only the sdist has, such as PKG-INFO, does not count.
        if ignored := [p for p in differing if engine.role(p) is Role.PACKAGING and p in new]:
            paths = _format_paths(ignored)
            note(
                f"upstream's packaging is not run, so of the changes to {paths}, only "
                "the requirements and entry points in a pyproject.toml count"
            )
        changes = dict(_changed_members(wheel, engine, old, new, differing))
        if OMITTED in fork:  # A tree without that list is an older lane's, whose wheel must stay.
            _require_same_setup(old, new)
            changes |= _changed_entry_points(wheel, old, new)
        # The wheel records both of its parents, for the manifest of the wheels built from it.
        release, tree = (Upstream(path.name, sha256_of(path)) for path in (binaries, source))
        ancestry_name = f"{wheel.dist_info}/{ANCESTRY}"
        changes[ancestry_name] = Recorded.compress(ancestry_name, ancestry.render([release, tree]))
        out = folder / str(wheel.name._replace(version=version))
        rewrite(wheel, changes, out, requirements=needs)
    # Later steps read the tree in place of an sdist, so it gets the same form.
    pin = Member.compress(SDIST_PIN, f"{tree.file} {tree.sha256}".encode())
    members = (
        Member.compress(path, file.data, file.executable, level=1) for path, file in new.items()
    )
    stale = compiled_from_members({path: old.get(path) for path in native})
    write_archive(folder / SOURCES, [pin, *members, *stale, *external_members(externals)])


def _files(archive: Archive, engine: Engine) -> dict[str, File]:
    """Read a source archive, without any libraries, which come from the binaries.

    Paths become those of the wheel, so `python/sglang/x.py` is `sglang/x.py`.
    """
    return {
        engine.tree_path(name): File(bytes(archive.read(name)), archive.is_executable(name))
        for name in archive.names
        if name not in (SDIST_PIN, OMITTED) and not is_library(name)
    }


def _format_paths(paths: list[str], separator: str = ", ") -> str:
    more = [f"and {len(paths) - _MAX_PATHS_SHOWN} more"] if len(paths) > _MAX_PATHS_SHOWN else []
    return separator.join([*paths[:_MAX_PATHS_SHOWN], *more])


def _require_compilable(wheel: Wheel, engine: Engine, native: list[str], has_cmake: bool) -> None:
    """Refuse a tree with native changes that can neither be compiled nor left out."""
    needed = [p for p in native if not any(part.is_among([p]) for part in engine.optional)]
    doubt = doubt_about_sources(wheel.name.version)
    compiles = engine.compiles and has_cmake and not (doubt or engine.folders)
    stale = [p for p in needed if engine.role(p) is Role.NATIVE]
    if stale := [path for path in stale if not (compiles and is_cmake_source(path))]:
        listed = _format_paths(list(map(engine.repository_path, stale)), "\n  ")
        raise InputError(
            f"the binaries of {engine.name} {wheel.name.version} were compiled from other native "
            f"sources than this tree's, and {doubt or 'enginekiln cannot compile these'}:\n"
            f"  {listed}\nGive --binaries a release or a nightly that has the same files."
        )


def _reads_requirements(wheel: Wheel, differing: list[str]) -> bool:
    """Say whether the tree's requirements are the wheel's. Refuse a change to a ROCm build's."""
    engine = engine_of(wheel)
    changed = list(filter(engine.lists_rocm_requirements, differing))
    if not (changed or set(engine.requirements) & set(differing)):
        return True
    if not (backend := backend_of_wheel(wheel)) or backend.changes_libraries:
        return True
    if changed:
        raise InputError(
            f"the source tree changes {changed[0]}, which enginekiln does not read for "
            f"{backend.platform}. Give --binaries a release or a nightly that has the same file."
        )
    return False


def _requirements(wheel: Wheel, old: dict[str, File], new: dict[str, File]) -> Requirements:
    """Return the requirements that the tree changes. Refuse a change of torch."""
    # `changes` compares two patched trees, so each whole tree is given as a patch to the wheel.
    before, after = (PatchedTree(SourceTree(wheel, None)) for _ in range(2))
    before.changes, after.changes = Files(old), Files(new)
    changed = requirements.changes(after, before)
    if "torch" in changed and any(map(is_library, wheel.names)):
        raise InputError(
            f"the source tree requires {' '.join(changed['torch']) or 'no torch'}, and "
            f"{wheel.path.name} was linked against another. Give --binaries a release or a "
            "nightly with that torch."
        )
    return changed


def _setup_arguments(file: File, path: str) -> dict[str, str]:
    """Return the source of each argument in `_SETUP_ARGUMENTS` that a setup.py passes."""
    try:
        nodes = ast.walk(ast.parse(file.data))
    except SyntaxError as error:
        raise InputError(f"{path} is malformed: {error}. Correct it.") from None
    keywords = (node for node in nodes if isinstance(node, ast.keyword))
    return {str(k.arg): ast.unparse(k.value) for k in keywords if k.arg in _SETUP_ARGUMENTS}


def _require_same_setup(old: dict[str, File], new: dict[str, File]) -> None:
    """Refuse a tree whose setup.py, which is not run, asks for another wheel than upstream's."""
    for path in ("setup.py", "python/setup.py"):
        if path in new and old.get(path) != new[path]:
            before = _setup_arguments(old[path], path) if path in old else {}
            if changed := before.items() ^ _setup_arguments(new[path], path).items():
                raise InputError(
                    f"the source tree changes {min(changed)[0]} in {path}, which enginekiln does "
                    "not run. Make that change in pyproject.toml or in the requirements' files."
                )


def _entry_points(files: dict[str, File]) -> str:
    """Format the scripts and entry points of a tree's pyproject.toml as entry_points.txt."""
    path = next(filter(files.__contains__, ("python/pyproject.toml", "pyproject.toml")), "")
    try:
        project = tomllib.loads(decode_saved(files[path].data, path) if path else "").get(
            "project", {}
        )
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is malformed: {error}. Correct it.") from None
    groups = {"console_scripts": project.get("scripts"), **project.get("entry-points", {})}
    return "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in sorted(entries.items()))
        for group, entries in sorted(groups.items())
        if entries
    )


def _changed_entry_points(
    wheel: Wheel, old: dict[str, File], new: dict[str, File]
) -> dict[str, Recorded]:
    """Return the wheel's new entry_points.txt, if the tree changes what goes into it."""
    name, text = f"{wheel.dist_info}/entry_points.txt", _entry_points(new)
    return {} if text == _entry_points(old) else {name: Recorded.compress(name, text.encode())}


def _changed_members(
    wheel: Wheel, engine: Engine, old: dict[str, File], new: dict[str, File], differing: list[str]
) -> Iterator[tuple[str, Recorded | None]]:
    """Yield the wheel's members to replace or, with None, to remove.

    Generated files that only the wheel has stay in it, and files that upstream does not ship stay
    out.
    """
    for path in differing:
        name, file = path.removeprefix(SITE), new.get(path)
        if engine.role(path) is not Role.SHIPPED or (path in old and name not in wheel):
            continue
        # A file such as `_version.py` is in the sdist, and never in a repository.
        if file or not path.endswith(engine.generated):
            yield name, file and Recorded.compress(name, file.data, file.executable)
