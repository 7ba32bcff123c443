"""Keeps the recipes of several Compose services apart, although their patches share one lane."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.transaction import Writes
from enginekiln.engines import engine_named
from enginekiln.engines.engine import SITE
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.lanes.image_writer import leave_out
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.recipe import RECIPES, Recipe
from enginekiln.patches.series import companion_folders, read_series_if_any

ORIGIN = "the Compose file"  # In the header of each patch, and in the first line of each recipe.


def name_in(lane: Lane, patch: Path) -> str:
    """Return a patch's name in a recipe's `without`."""
    return patch.relative_to(lane.patches).as_posix()


def _earlier(state: StageState, lane: Lane) -> Iterator[tuple[str, list[str]]]:
    """Yield each patch that came from a Compose file, with its paths in site-packages."""
    folders: Mapping[str, Path] = {
        state.engine.name: lane.patches,
        **companion_folders(lane.patches),
    }
    for package, folder in folders.items():
        in_tree = engine.tree_path if (engine := engine_named(package)) else str
        for patch in read_series_if_any(folder):
            if f" of {ORIGIN} " in patch.diff.header:
                paths = [in_tree(path).removeprefix(SITE) for path in patch.diff.paths]
                yield name_in(lane, folder / patch.name), paths


def patches_of_others(
    state: StageState, lane: Lane, mounted: Collection[str], read: Collection[str]
) -> list[str]:
    """List the other services' patches that this one must leave out.

    A patch stays if this service mounts over all of its files, as its own patches build on that.
    `mounted` and `read` are paths in site-packages. The service's script has used those in `read`.
    """
    tops, others = tuple(f"{path}/" for path in mounted), []
    for name, paths in _earlier(state, lane):
        kept = [path for path in paths if not f"{path}/".startswith(tops)]
        if kept and (kept != paths or any(path in read for path in kept)):
            raise InputError(
                f"it changes only a part of what {name} does for another service. Give it a lane "
                f"of its own, with `enginekiln pin NAME {lane.name}`."
            )
        others += [name] if kept else []
    return others


def keep_from_others(lane: Lane, added: list[str]) -> Writes:
    """Return the writes that leave new patches out of the recipes of the other services."""
    writes: Writes = {}
    for path in sorted((lane.root / RECIPES).glob("*.y*ml")) if added else ():
        is_imported = ORIGIN.encode() in path.read_bytes().partition(b"\n")[0]
        if is_imported and (recipe := Recipe.read(path)).lane == lane.name:
            writes |= leave_out(recipe, added)
    return writes
