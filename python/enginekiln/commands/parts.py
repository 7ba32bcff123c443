"""The series that a workspace's lane has: its engine's, and its companions'."""

from collections.abc import Iterator
from contextlib import contextmanager

from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive_folder
from enginekiln.commands.editing import Part
from enginekiln.commands.worktree import WorkTree
from enginekiln.lanes.lane import LANES, Lane, Release, find_lane, workspace_root


@contextmanager
def changing(name: str) -> Iterator[Lane]:
    """A lane that may be written to, by one command at a time."""
    lane = find_lane(name)
    if lane.root != workspace_root():
        raise InputError(
            f"the lane {name} is built in, and this folder is in no workspace that has it. Run "
            "this in a checkout, or make a lane of your own with `enginekiln pin`."
        )
    with exclusive_folder(lane.root / LANES):
        yield find_lane(name)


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
