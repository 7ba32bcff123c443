"""Moves a series into a work tree and back, and loses no work on either side."""

import hashlib
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.base.transaction import Writes, write_all
from enginekiln.lanes.lane import Release
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.target import Target
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.patching import Files, PatchConflictError, PatchedTree
from enginekiln.patches.series import Patch, read_series_if_any
from enginekiln.patches.series_writer import new_name, rewrite, with_header
from enginekiln.steps.plan import make_plan
from enginekiln.workspace.worktree import Commit, Sync, WorkTree, message_of


class Part(NamedTuple):
    """The series of a lane's engine, or of one of its companions."""

    name: str
    release: Release
    patches: Path
    tree: WorkTree
    target: Target

    @property
    def series(self) -> list[Patch]:
        return read_series_if_any(self.patches)

    @property
    def digest(self) -> str:
        return self.digest_of({p.name: (self.patches / p.name).read_bytes() for p in self.series})

    def digest_of(self, files: dict[str, bytes]) -> str:
        wheel, _, source = self.release
        state = wheel.sha256 + (source.sha256 if source else ""), list(files.items())
        return hashlib.sha256(repr(state).encode()).hexdigest()

    @property
    def has_unsaved_work(self) -> bool:
        sync, tree = self.tree.sync, self.tree
        return bool(sync and (tree.is_rebasing or tree.head != sync.head or tree.uncommitted()))


def open_part(part: Part) -> None:
    digest = part.digest
    if (sync := part.tree.sync) and sync.series == digest:
        return
    if part.has_unsaved_work:
        raise InputError(
            f"{part.patches} has changed, and {part.tree.folder} holds work that is not exported. "
            f"{_ways_out(part)}"
        )
    place = nullcontext(part.tree) if part.tree.exists else part.tree.creating()
    with open_release(part.release) as source, place as tree:
        last = tree.record(source, part.series)[1]
        tree.start_moving()
        tree.check_out(last)
        write_all(tree.in_sync_with(digest))


def _ways_out(part: Part) -> str:
    """For a series and a work tree that have both changed. The way that loses nothing is first."""
    text = f"To keep both, move {part.tree.folder} away, start again, and bring its commits over."
    commits = [] if part.tree.is_rebasing else part.tree.commits()
    known = {commit.patch_name for commit in commits}
    others = ", ".join(patch.name for patch in part.series if patch.name not in known)
    loss = f", and may delete {others}" if others else ""
    return f"{text} `enginekiln export {part.name} --force` overwrites the series instead{loss}."


def export_part(part: Part, force: bool) -> Writes:
    sync = require_exportable(part, force)
    if part.tree.root != sync.root:
        raise InputError(
            f"the commits in {part.tree.folder} do not start from {part.release}. "
            f"Rebase them onto {sync.root[:12]}."
        )
    files = exported(part, part.release)
    writes = rewrite(part.patches, files)
    write_all(writes | part.tree.in_sync_with(part.digest_of(files)))
    return writes


def require_exportable(part: Part, force: bool) -> Sync:
    folder = part.tree.folder
    if not (sync := part.tree.sync):
        raise InputError(f"there is no work tree in {folder}. Run `enginekiln edit {part.name}`.")
    if part.tree.is_rebasing and not part.tree.has_stopped_at_a_commit:
        raise InputError(
            f"a rebase is under way in {folder}, and not at a conflict. If you paused it, finish "
            "it. If it was interrupted, run `git rebase --abort` there, and start again."
        )
    if part.tree.is_rebasing:
        patch, files = part.tree.conflict()
        raise InputError(
            f"{patch} is in conflict in {folder}:"
            + "".join(f"\n  {file}" for file in files)
            + "\nResolve it there, then run `git add` and `git rebase --continue`; `git rebase "
            f"--skip` drops the patch. Then run `enginekiln export {part.name.partition('/')[0]}`."
            "\nThe lane is as it was until then. `git rebase --abort` gives up."
        )
    if changed := part.tree.uncommitted():
        raise InputError(
            f"{folder} has changes that are in no commit, such as {changed[0]}. "
            "Commit them (git add --force for an ignored path), or undo them."
        )
    if sync.series != part.digest and not force:
        raise InputError(
            f"{part.patches} or its lane has changed since {folder} was opened, and exporting "
            f"would undo that. {_ways_out(part)}"
        )
    return sync


def exported(part: Part, release: Release) -> dict[str, bytes]:
    """The work tree's commits as patch files. A file that already does its commit's work stays."""
    old = {patch.name: patch for patch in part.series}
    present = {path.name for path in part.patches.glob("*")}
    files: dict[str, bytes] = {}
    patches = []
    with open_release(release) as source:
        tree = PatchedTree(source)
        commits = part.tree.commits()
        claimed = {commit.patch_name for commit in commits}
        for commit in commits:
            if not (edits := part.tree.edits(commit)):
                note(f"{commit.id[:12]} changes nothing, and is left out")
                continue
            title = commit.patch_name or commit.message.partition("\n")[0]
            # A commit that was exported before still has no line that names its file.
            alike = (
                n
                for n, p in old.items()
                if n not in claimed and p.diff.subject == " ".join(title.split())
            )
            previous = old.pop(commit.patch_name or next(alike, ""), None)
            name = (
                previous.name
                if previous
                else new_name(title.removesuffix(".patch"), {*present, *files})
            )
            label = f"commit {commit.id[:12]} ({name})"
            patch = Patch(name, label, read_diff(edits, label))
            result = tree.result_of(patch)
            patches.append(patch)
            keeps_header = previous and _same_words(message_of(previous.diff), commit)
            if previous and keeps_header and _effect(tree, previous) == _changed(tree, result):
                files[name] = (part.patches / name).read_bytes()
            else:
                header = previous.diff.header if previous and keeps_header else commit.message
                files[name] = with_header(header, edits)
            tree.commit(patch, result)
        make_plan(source, patches, part.target).accepted()
    return files


def _same_words(header: str, commit: Commit) -> bool:
    """Git drops comment lines and spare white space from a message that passes an editor."""

    def words(text: str) -> list[str]:
        kept = (line for line in text.splitlines() if not line.startswith(("#", "Patch:")))
        return " ".join(kept).split()

    return words(header) == words(commit.message)


def _changed(tree: PatchedTree, files: Files) -> Files:
    return {path: file for path, file in files.items() if file != tree.get(path)}


def _effect(tree: PatchedTree, patch: Patch) -> Files | None:
    try:
        return _changed(tree, tree.result_of(patch))
    except PatchConflictError:
        return None
