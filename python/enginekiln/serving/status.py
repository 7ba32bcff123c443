"""Lists a workspace's lanes, recipes, unexported edits and environments, for `status`."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, host
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.lanes.lane import Lane, lane_files, workspace_root
from enginekiln.lanes.recipe import Recipe, recipe_files
from enginekiln.lanes.specs import resolve
from enginekiln.lanes.target import Target
from enginekiln.patches.series import read_series_if_any
from enginekiln.pipeline.selection import series_of
from enginekiln.serving.builds import UNPATCHED_SUFFIX, build_digest
from enginekiln.serving.environment import workspace_folder
from enginekiln.wheels.install_record import InstallRecord
from enginekiln.workspace.edits import edited_patches, unexported_edits


class Entry(NamedTuple):
    """One line of the status."""

    fields: dict[str, object]
    text: str


def _links_folder() -> Path:
    """Return the folder with a link to each environment that this workspace has installed into."""
    return cache_folder() / "records" / f"environments-{workspace_folder().name}"


def remember(environment: Path) -> None:
    """Note one of the user's environments, so that the status lists it."""
    link = _links_folder() / hashlib.sha256(os.fsencode(environment)).hexdigest()[:16]
    if not link.is_symlink():
        with atomic.replacing(link) as scratch:
            scratch.symlink_to(environment)


def _own(files: dict[str, Path]) -> dict[str, Path]:
    """Keep the workspace's lanes or recipes. Outside a workspace, keep the built-in ones too."""
    return {n: path for n, path in files.items() if not (workspace_root() and path.is_absolute())}


def _broken(name: str, error: InputError) -> Entry:
    return Entry({"name": name, "error": str(error)}, f"{name}: {error}")


def _lanes() -> Iterator[Entry]:
    for name, path in _own(lane_files()).items():
        try:
            lane = Lane.read(path)
            all_series = series_of(resolve(name, lane.target), [], lane.patches)[1:]
            patches = [patch.name for patch in read_series_if_any(lane.patches)]
            patches += [each.prefix + patch.name for each in all_series for patch in each.patches]
        except InputError as error:
            yield _broken(name, error)
        else:
            text = f"{name}: {lane.release}, {len(patches)} patch{'es' * (len(patches) != 1)}"
            yield Entry({"name": name, "release": str(lane.release), "patches": patches}, text)


def _recipes() -> Iterator[Entry]:
    for name, path in _own(recipe_files()).items():
        try:
            recipe = Recipe.read(path)
        except InputError as error:
            yield _broken(name, error)
        else:
            text = f"{name}: {recipe.model or 'any model'} on {recipe.lane}"
            yield Entry({"name": name, "lane": recipe.lane, "model": recipe.model}, text)


def _edits() -> Iterator[Entry]:
    for path in _own(lane_files()).values():
        with suppress(InputError):  # The lane's own line reports that.
            for edits in unexported_edits(Lane.read(path)):
                name, folder = edits.series.name, edits.series.tree.folder
                fields = {"name": name, "path": folder, "commits": edits.has_commits}
                first = "commit, and " * bool(edits.files)
                text = f"{edits}: {first}run `enginekiln export {name}`"
                yield Entry({**fields, "uncommitted": edits.files}, text)


def _is_current(record: InstallRecord) -> bool:
    """Say whether an environment has what `install` would put there now."""
    with suppress(InputError):
        spec = resolve(record.spec, Target(host.cpu()))
        if spec.lane and spec.patches:
            edited = edited_patches(unexported_edits(spec.lane))
            all_series = series_of(spec, read_series_if_any(spec.patches), spec.patches, edited)
            return record.build == build_digest(all_series) and not record.unfinished
    return False


def _environments() -> Iterator[Entry]:
    users = sorted(link.readlink() for link in _links_folder().glob("[!.]*"))
    ours = sorted(workspace_folder().glob("[!.]*"))
    for folder in (*users, *(path for path in ours if UNPATCHED_SUFFIX not in path.name)):
        with suppress(InputError):
            if (record := InstallRecord.read(folder)).spec:
                fix = f"run `enginekiln install {record.spec} --into {folder}`"
                fix = fix if folder in users else f"`enginekiln serve {record.spec}` updates it"
                is_current = _is_current(record)
                state = "up to date" if is_current else f"out of date: {fix}"
                fields = {"path": folder, "spec": record.spec, "up_to_date": is_current}
                yield Entry(fields, f"{folder} has {record.spec}, and is {state}")


def status() -> dict[str, list[Entry]]:
    """Return the entries of each section, by its key in the JSON."""
    sections = {
        "lanes": _lanes,
        "recipes": _recipes,
        "edits": _edits,
        "environments": _environments,
    }
    return {name: list(entries()) for name, entries in sections.items()}
