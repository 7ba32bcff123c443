"""The series that a workspace's lane has: its engine's, and its companions'."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from enginekiln.base import atomic, transaction
from enginekiln.base.errors import InputError
from enginekiln.lanes.lane import LANES, Lane, Release, find_lane, workspace_root
from enginekiln.patches.series import companion_folders
from enginekiln.workspace.editing import Part
from enginekiln.workspace.worktree import WorkTree


@contextmanager
def changing(name: str) -> Iterator[Lane]:
    """A lane that may be written to, by one command at a time."""
    lane = find_lane(name)
    if lane.root != workspace_root():
        raise InputError(
            f"the lane {name} is built in, and this folder is in no workspace that has it. Run "
            "this in a checkout, or make a lane of your own with `enginekiln pin`."
        )
    series = lane.patches, *companion_folders(lane.patches).values()
    with transaction.changing(lane.root / LANES, *series):
        _put_in_order(lane, keep=True)
        try:
            yield find_lane(name)
        except BaseException:
            with suppress(InputError, OSError):  # The next command tries again.
                _put_in_order(lane, keep=False)
            raise


def _put_in_order(lane: Lane, keep: bool) -> None:
    """Clear up after a command that did not finish in the lane's work trees."""
    trees = lane.root / "worktrees"
    transaction.settle(trees)
    atomic.sweep(trees)
    for folder in [trees / lane.name, *sorted(trees.glob(f"{lane.name}.*"))]:
        transaction.settle(folder / ".git")
        WorkTree(folder).move_back(keep)


def part_of(lane: Lane, companion: str = "") -> Part:
    trees = lane.root / "worktrees"
    if not companion:
        return Part(lane.name, lane.release, lane.patches, WorkTree(trees / lane.name), lane.target)
    pin, folder = lane.companion(companion)
    tree = WorkTree(trees / f"{lane.name}.{pin.name}")
    return Part(f"{lane.name}/{pin.name}", Release(pin), folder, tree, lane.target)


def patched_parts(lane: Lane) -> list[Part]:
    parts = [part_of(lane, name) for name in ["", *lane.patched_companions]]
    return [part for part in parts if part.series]
