"""Lays a folder of whole files over the package."""

import os
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.commands.importing.change import Change
from enginekiln.commands.importing.litter import is_litter
from enginekiln.commands.importing.paths import Locator
from enginekiln.commands.importing.staleness import distance, signs_of_another_release
from enginekiln.engines.source import File
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.series import read_patch_bytes

_BESIDE_THE_OVERLAY = (".md", ".sh", ".patch", ".diff", "Dockerfile", "LICENSE")
_MAX_FILES = 20_000


def import_overlay(tree: PatchedTree, folder: Path, force: bool) -> Change:
    locator, given = Locator(tree), _read(folder)
    # A folder that is named after a part of the package stands for it.
    named = {path: f"{folder.resolve().name}/{path}" for path in given}
    found = {}
    for path, data in given.items():
        exact = [c for c in locator.candidates(named[path]) if f"/{c}".endswith(f"/{named[path]}")]
        if choice := _likest(tree, folder / path, data, exact or locator.candidates(path)):
            found[path] = choice
            locator.learn(path, choice)
    files: Files = {}
    for path, data in given.items():
        place = found.get(path) or locator.place(path) or locator.place(named[path])
        if place and place in files:
            raise InputError(f"{folder} has two files for {place}. Remove one.")
        if path not in found and (path.endswith(_BESIDE_THE_OVERLAY) or locator.is_elsewhere(path)):
            warn(f"{folder / path} is not part of the package, and is left out")
        elif place:
            old = tree.get(place)
            crlf_by_accident = b"\r\n" in data and not (old and b"\r\n" in old.data)
            text = data.replace(b"\r\n", b"\n") if crlf_by_accident else data
            files[place] = File(text, bool(old and old.executable))
        else:
            raise InputError(
                f"where {folder / path} goes is ambiguous. Put it in the folders that it has in "
                f"the package, starting with {tree.source.engine.package}/."
            )
    if not files:
        raise InputError(
            f"{folder} holds no file of the package. Import its scripts and diffs one by one."
        )
    certain, likely = signs_of_another_release(tree, files)
    if certain and not force:
        raise InputError(
            f"{folder} was made for another release than {tree.source}:"
            + "".join(f"\n  {sign}" for sign in certain[:10])
            + "\nImport it on its own release, then upgrade. Or add --force."
        )
    for sign in (certain + likely)[:20]:
        warn(f"{folder} may be made for another release: {sign}")
    return Change(files)


def _read(folder: Path) -> dict[str, bytes]:
    files = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            name = path.relative_to(folder).as_posix()
            if path.is_file() and not is_litter(name):
                files[name] = read_patch_bytes(path, str(path))
            if len(files) > _MAX_FILES:
                raise InputError(f"{folder} has over {_MAX_FILES:,} files. Name the overlay alone.")
    return files


def _likest(tree: PatchedTree, source: Path, data: bytes, candidates: list[str]) -> str | None:
    """Of files with the same name, the one that shares clearly the most lines."""
    if len(candidates) < 2:
        return next(iter(candidates), None)
    ranked = sorted(
        (distance(file.data, data), path) for path in candidates if (file := tree.get(path))
    )
    if 2 * ranked[0][0] < ranked[1][0]:
        return ranked[0][1]
    raise InputError(
        f"{source} is ambiguous: it may be {ranked[0][1]} or {ranked[1][1]}. "
        "Put it in the folders that it has in the package."
    )
