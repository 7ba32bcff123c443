"""Turns a series into a git work tree and back, without losing work on either side."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import abridged, note
from enginekiln.base.transaction import Writes, write_all
from enginekiln.engines import engine_named
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.native_sources import with_all_sources
from enginekiln.lanes.pull_requests import provenance_of
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.patching import Files, PatchConflictError, PatchedTree
from enginekiln.patches.series import Patch
from enginekiln.patches.series_writer import new_name, rewrite, with_header
from enginekiln.pipeline.locking import source_writes
from enginekiln.steps.plan import make_plan
from enginekiln.workspace.lane_series import LaneSeries
from enginekiln.workspace.worktree import Commit, SyncState, message_of


def open_work_tree(series: LaneSeries) -> None:
    """Create or update the work tree, so that it has one commit for each patch of the series."""
    digest = series.digest
    if (state := series.tree.state) and state.series == digest:
        return
    if series.tree.has_unexported_work:
        raise InputError(
            f"{series.folder} has changed, and {series.tree.folder} holds work that is not "
            f"exported. {divergence_advice(series)}"
        )
    opened = nullcontext(series.tree) if series.tree.exists else series.tree.creating()
    with open_release(series.release) as source, opened as tree:
        head = tree.write_commits(source, series.patches)
        tree.begin_change()
        tree.check_out(head)
        write_all(tree.synced_state(digest))


def pin_all_sources(lane: Lane, series: LaneSeries) -> LaneSeries:
    """Pin the native sources that a lane's base lacks, and return its series with them."""
    engine = engine_named(series.release.wheel.name)
    if not (engine and engine.compiles):
        raise UsageError(f"enginekiln cannot compile {series.release}. Leave --sources out.")
    if series.tree.has_unexported_work:
        raise InputError(
            f"{series.tree.folder} holds work that is not exported. Run `enginekiln export "
            f"{series.name}` first."
        )
    release = with_all_sources(Spec(series.release, lane.target, indexes=lane.indexes)).release
    write_all(source_writes(lane, release))
    return series._replace(release=release)


def divergence_advice(series: LaneSeries) -> str:
    """Say what to do when a series and its work tree have both changed. The safe way is first."""
    commits = [] if series.tree.is_rebasing else series.tree.commits()
    committed = {commit.patch_name for commit in commits}
    others = ", ".join(patch.name for patch in series.patches if patch.name not in committed)
    loss = f", and may delete {others}" if others else ""
    return (
        f"To keep both, move {series.tree.folder} away, start again, and bring its commits over. "
        f"`enginekiln export {series.name} --force` overwrites the series instead{loss}."
    )


def export_work_tree(series: LaneSeries, force: bool) -> Writes:
    """Write the work tree's commits as the series, and return the files that changed."""
    state = require_exportable(series, force)
    if series.tree.root != state.root:
        raise InputError(
            f"the commits in {series.tree.folder} do not start from {series.release}. "
            f"Rebase them onto {state.root[:12]}."
        )
    files = patch_files(series, series.release)
    writes = rewrite(series.folder, files)
    write_all(writes | series.tree.synced_state(series.digest_of(files)))
    return writes


def require_exportable(series: LaneSeries, force: bool) -> SyncState:
    """Refuse a work tree that is missing, in a rebase, not committed, or behind its series."""
    tree, folder = series.tree, series.tree.folder
    if not (state := tree.state):
        raise InputError(f"there is no work tree in {folder}. Run `enginekiln edit {series.name}`.")
    if tree.is_rebasing and not tree.has_stopped_at_a_commit:
        raise InputError(
            f"a rebase is under way in {folder}, and not at a conflict. If you paused it, finish "
            "it. If it was interrupted, run `git rebase --abort` there, and start again."
        )
    if tree.is_rebasing:
        lane, name = series.name.partition("/")[0], tree.conflicting_patch()
        known = next((provenance_of(patch) for patch in series.patches if patch.name == name), None)
        advice = (
            f" If {known.request} has been rebased, then upgrade with --refresh." if known else ""
        )
        raise InputError(
            f"{name} is in conflict in {folder}:"
            + "".join(f"\n  {file}" for file in abridged(tree.unresolved_files()))
            + "\nResolve it there, then run `git add` and `git rebase --continue`; `git rebase "
            f"--skip` drops the patch. Then run `enginekiln export {lane}`."
            "\nThe lane is as it was until then. `git rebase --abort` gives up." + advice
        )
    if changed := tree.uncommitted():
        raise InputError(
            f"{folder} has changes that are in no commit, such as {changed[0]}. "
            "Commit them (git add --force for an ignored path), or undo them."
        )
    if state.series != series.digest and not force:
        raise InputError(
            f"{series.folder} or its lane has changed since {folder} was opened, and exporting "
            f"would undo that. {divergence_advice(series)}"
        )
    return state


class NamedCommit(NamedTuple):
    """A work tree's commit as a patch."""

    commit: Commit
    patch: Patch
    diff: bytes
    old: Patch | None  # The patch of the series that it takes the place of.


def named_commits(series: LaneSeries) -> Iterator[NamedCommit]:
    """Yield each commit that changes something, with the name that its patch file has or gets."""
    unmatched = {patch.name: patch for patch in series.patches}
    taken = {path.name for path in series.folder.glob("*")}
    commits = series.tree.commits()
    named = {commit.patch_name for commit in commits}
    for commit in commits:
        if not (diff := series.tree.diff_of(commit)):
            note(f"{commit.id[:12]} changes nothing, and is left out")
            continue
        title = commit.patch_name or commit.message.partition("\n")[0]
        # A user's own commit has no trailer even after an export, so match its subject.
        subject = " ".join(title.split())
        alike = (n for n, p in unmatched.items() if n not in named and p.diff.subject == subject)
        old = unmatched.pop(commit.patch_name or next(alike, ""), None)
        taken.add(name := old.name if old else new_name(title.removesuffix(".patch"), taken))
        label = f"commit {commit.id[:12]} ({name})"
        parsed = read_diff(diff, label)._replace(header=commit.message)
        yield NamedCommit(commit, Patch(name, label, parsed), diff, old)


def patch_files(series: LaneSeries, release: Release) -> dict[str, bytes]:
    """Convert the work tree's commits into patch files for `release`, by file name.

    An existing file keeps its bytes if it has the same message and the same effect as its commit.
    """
    files: dict[str, bytes] = {}
    patches = []
    with open_release(release) as source:
        tree = PatchedTree(source)
        for commit, patch, diff, old in named_commits(series):
            name = patch.name
            patches.append(patch)
            result = tree.result_of(patch)
            if not (old and _has_message(old, commit)):
                files[name] = with_header(commit.message, diff)
            elif _has_effect(tree, old, result):
                files[name] = (series.folder / name).read_bytes()
            else:
                files[name] = with_header(old.diff.header, diff)
            tree.commit(patch, result)
        plan = make_plan(source, patches, series.target)
        if plan.refusal:
            lane = series.name.partition("/")[0] if release != series.release else series.name
            raise InputError(
                f"{plan.refusal}\nChange the commits in {series.tree.folder}, and then run "
                f"`enginekiln export {lane}`."
            )
        plan.accepted()
    return files


def _has_message(patch: Patch, commit: Commit) -> bool:
    """Compare two messages, ignoring the comments and white space that git drops in an editor."""

    def words(text: str) -> list[str]:
        lines = (line for line in text.splitlines() if not line.startswith(("#", "Patch:")))
        return " ".join(lines).split()

    return words(message_of(patch.diff)) == words(commit.message)


def _has_effect(tree: PatchedTree, patch: Patch, result: Files) -> bool:
    """Say whether `patch` applies to `tree`, and makes the same changes as `result`."""

    def changed(files: Files) -> Files:
        return {path: file for path, file in files.items() if file != tree.get(path)}

    try:
        return changed(tree.result_of(patch)) == changed(result)
    except PatchConflictError:
        return False
