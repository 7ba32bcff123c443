"""Finds a lane's patch series and their git work trees, and locks a lane while it is changed."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, transaction
from enginekiln.base.errors import InputError
from enginekiln.lanes.lane import LANES, Lane, Release, workspace_root
from enginekiln.lanes.recipe import find_lane
from enginekiln.lanes.target import Target
from enginekiln.patches.series import Patch, companion_folders, read_series_if_any
from enginekiln.workspace.worktree import WorkTree

WORK_TREES = "worktrees"


class LaneSeries(NamedTuple):
    """The series of a lane's engine, or of one of its companions, with its work tree."""

    name: str  # `vllm` for the engine's series, and `vllm/flashinfer-python` for a companion's.
    release: Release
    folder: Path
    tree: WorkTree
    target: Target

    @classmethod
    def of(cls, lane: Lane, name: str = "") -> "LaneSeries":
        """Return a companion's series if `name` is `LANE/COMPANION`, and else the engine's."""
        trees = lane.root / WORK_TREES
        if not (companion := name.partition("/")[2]):
            tree = WorkTree(trees / lane.name)
            return cls(lane.name, lane.release, lane.patches, tree, lane.target)
        pin, folder = lane.companion(companion)
        tree = WorkTree(trees / f"{lane.name}.{pin.name}")
        return cls(f"{lane.name}/{pin.name}", lane.release_of(pin.name), folder, tree, lane.target)

    @property
    def patches(self) -> list[Patch]:
        return read_series_if_any(self.folder)

    @property
    def digest(self) -> str:
        """Hash the release and the patch files as they are on disk now."""
        return self.digest_of({p.name: (self.folder / p.name).read_bytes() for p in self.patches})

    def digest_of(self, files: dict[str, bytes]) -> str:
        """Hash the release and the given patch files. Work trees store this, so keep its form."""
        wheel, sdist, source = self.release.wheel, self.release.sdist, self.release.source
        # Only a release on an index has always had its sdist.
        is_added = sdist and not source and (wheel.origin or sdist.origin)
        pins = filter(None, (wheel, source, sdist if is_added else None, *self.release.externals))
        state = "".join(pin.sha256 for pin in pins), list(files.items())
        return hashlib.sha256(repr(state).encode()).hexdigest()


def patched_series(lane: Lane) -> list[LaneSeries]:
    """List the lane's series that have at least one patch."""
    names = [lane.name, *(f"{lane.name}/{name}" for name in lane.patched_companions)]
    return [series for name in names if (series := LaneSeries.of(lane, name)).patches]


@contextmanager
def locked_lane(name: str) -> Iterator[Lane]:
    """Yield a lane of this workspace, which no other command can change until the block ends."""
    lane = find_lane(name)
    if lane.root != workspace_root():
        raise InputError(
            f"the lane {lane.name} is built in, and this folder is in no workspace that has it. "
            "Run this in a checkout, or make a lane of your own with `enginekiln pin`."
        )
    folders = lane.patches, *companion_folders(lane.patches).values()
    with transaction.changing(lane.root / LANES, *folders):
        _restore_work_trees(lane, back_up=True)
        try:
            yield find_lane(name)
        except BaseException:
            with suppress(InputError, OSError):  # The next command tries again.
                _restore_work_trees(lane, back_up=False)
            raise


def _restore_work_trees(lane: Lane, back_up: bool) -> None:
    """Undo what an interrupted command did to the lane's work trees."""
    trees = lane.root / WORK_TREES
    transaction.settle(trees)
    atomic.sweep(trees)
    for folder in [trees / lane.name, *sorted(trees.glob(f"{lane.name}.*"))]:
        transaction.settle(folder / ".git")
        WorkTree(folder).roll_back(back_up)
