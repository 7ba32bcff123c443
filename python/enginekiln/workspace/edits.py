"""Finds the edits in a lane's work trees that are not exported, and turns them into patches."""

import re
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.lanes.lane import Lane
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.series import Patch
from enginekiln.patches.series_writer import with_header
from enginekiln.workspace.editing import divergence_advice, named_commits
from enginekiln.workspace.lane_series import WORK_TREES, LaneSeries

UNCOMMITTED = "uncommitted.patch"  # Holds all changes that are in no commit.
# What Emacs and Vim leave beside a file while it is open, and git is not told to ignore.
_EDITORS_OWN = re.compile(r"(.*/)?(\.#[^/]*|#[^/]*#|\.[^/]*\.sw[a-p]|4913)")
_SHOWN_FILES = 3


class Edits(NamedTuple):
    """What a work tree has, and its series lacks."""

    series: LaneSeries
    has_commits: bool  # Whether its commits have changed since `edit` or `export`.
    files: list[str]  # Those with changes that are in no commit.

    def __str__(self) -> str:
        more = len(self.files) - _SHOWN_FILES
        files = ", ".join(self.files[:_SHOWN_FILES]) + f" and {more} more" * (more > 0)
        kinds = ["new or changed commits"] * self.has_commits
        kinds += [f"uncommitted changes to {files}"] * bool(files)
        return f"{self.series.tree.folder} ({'; '.join(kinds)})"

    def patches(self) -> list[Patch]:
        """Return the whole series as the work tree has it. Neither of them is changed."""
        series, tree = self.series, self.series.tree
        state = tree.state
        assert state
        if tree.is_rebasing or state.moving or (self.has_commits and tree.root != state.root):
            raise InputError(
                f"a rebase or an upgrade is under way in {tree.folder}. `enginekiln export "
                f"{series.name}` finishes it, or says what is left to do."
            )
        if state.series != series.digest:
            raise InputError(
                f"{series.folder} or its lane has changed, and {tree.folder} has other edits. "
                f"{divergence_advice(series)}"
            )
        patches = series.patches
        if self.has_commits:
            patches = [each.patch for each in named_commits(series)]
        if diff := self.files and tree.diff_of_files(self.files):
            source = f"the uncommitted edit in {tree.folder}"
            text = with_header("Changes that are in no commit", diff)
            patches.append(Patch(UNCOMMITTED, source, read_diff(text, source)))
        return patches


def opened_series(lane: Lane) -> list[LaneSeries]:
    """List the lane's series that have a work tree."""
    folders = sorted((lane.root / WORK_TREES).glob(f"{lane.name}.*/"))
    companions = (folder.name.partition(".")[2] for folder in folders)
    names = ["", *(f"{lane.name}/{name}" for name in companions if lane.pin_of(name))]
    return [series for name in names if (series := LaneSeries.of(lane, name)).tree.exists]


def unexported_edits(lane: Lane) -> list[Edits]:
    """List the edits in each of the lane's work trees that has any."""
    found = []
    for series in opened_series(lane):
        if state := (tree := series.tree).state:
            files = [path for path in tree.uncommitted() if not _EDITORS_OWN.fullmatch(path)]
            found.append(Edits(series, tree.is_rebasing or tree.head != state.head, files))
    return [edits for edits in found if edits.has_commits or edits.files]


def edited_patches(edits: list[Edits]) -> dict[str, list[Patch]]:
    """Return each edited series, by its package's name."""
    return {each.series.release.wheel.name: each.patches() for each in edits}
