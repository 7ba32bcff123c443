"""Turns the changes that each instruction makes to the installed packages into patches."""

import posixpath
from collections.abc import Collection

from enginekiln.base.reporting import warn
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.instructions.state import Edit, StageState
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.draft_series import DraftSeries
from enginekiln.importer.paths import reason_to_leave_out
from enginekiln.importer.scripts.running import backups_among
from enginekiln.importer.staleness import another_release_error, signs_of_another_release
from enginekiln.importer.storable import refuse_added_secrets
from enginekiln.patches.patching import Files


def record(state: StageState, origin: str) -> None:
    """Add a replayed stage's changes to the series. `origin` names the input in each header."""
    draft, others, force = state.build.draft, state.modules, state.build.options.force
    # Changes that count only if a later step builds on them.
    deferred: dict[str, Files] = {name: {} for name in draft.series}
    for edit in state.changes:
        with state.build.dockerfile.blaming(edit.entry.step):
            for name, files in edit.changes.items():
                if after := _patchable(
                    edit.entry, draft.series[name], files, deferred[name], others
                ):
                    refuse_added_secrets(draft.series[name].tree, after, "it", force)
                    _add(draft.series[name], edit, after, origin)
    if any(edit.entry.step.name != "RUN" for edit in state.changes):
        _check_copies(draft.own, force)


def _add(series: DraftSeries, edit: Edit, after: Files, origin: str) -> None:
    line, edited = edit.entry.line, posixpath.splitext(posixpath.basename(min(after)))[0]
    words = edit.title.removeprefix("patch_").replace("_", " ").strip()
    words = f"edit {edited}" if words in ("", "patch", "fix", series.release.wheel.name) else words
    header = (
        f"{words.replace('-', ' ').capitalize()}\n\n"
        f"Imported from line {line} of {origin}, on {series.release}."
    )
    source = f"the patch of line {line}" if not edit.entry.patches else f"{words}, of line {line},"
    edit.entry.patches.append(series.add(after, words, header, source))


def _check_copies(own: DraftSeries, force: bool) -> None:
    """Refuse whole files that were made for another release."""
    files = {path: file for path, file in own.tree.changes.items() if file != own.start.get(path)}
    signs = signs_of_another_release(own.start, files).certain
    if signs and not force:
        raise another_release_error("what it copies", own.tree, signs)
    for sign in signs[:10]:
        warn(f"the copied files may be made for another release: {sign}")


def _patchable(
    entry: Entry, series: DraftSeries, files: Files, deferred: Files, others: Collection[str]
) -> Files:
    """Return the changes that go into a patch, and explain the others in `entry`.

    Backups, and the deletion of a whole package, are held in `deferred` for a later step.
    """
    tree = series.tree
    changed = {path: file for path, file in (deferred | files).items() if file != tree.get(path)}
    if changed.get(f"{tree.source.engine.package}/__init__.py", True) is None:
        entry.leave(f"it deletes {series.release}, which counts only if a later line refills it")
        deferred.update(changed)
        return {}
    backups = backups_among(tree, changed)
    deferred.clear()
    deferred.update({path: changed.pop(path) for path in backups})
    backups = [path for path in backups if path in files]
    hidden = [p for p, file in changed.items() if file and "/." in f"/{p}" and not tree.get(p)]
    for paths, text in ((backups, "backups"), (hidden, "hidden files")):
        if paths:
            entry.explain(f"{text} stay out: {listing(paths)}")
    if rejects := [path for path in backups if path.endswith(".rej")]:
        entry.leave(f"the hunks in {listing(rejects)}, which did not fit")
    reasons: dict[str, list[str]] = {}
    for path in (path for path in changed if path not in hidden):
        reasons.setdefault(reason_to_leave_out(tree.source, path, others) or "", []).append(path)
    patchable = reasons.pop("", [])
    for reason, paths in reasons.items():
        entry.leave(f"what it does to {listing(paths)}, as {reason}")
    return {path: changed[path] for path in patchable}
