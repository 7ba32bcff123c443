"""Turns the changes that each instruction makes to the installed packages into patches."""

import hashlib
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path

from enginekiln.base.derived import sha256_of
from enginekiln.base.reporting import warn
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.draft import Draft
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.draft_series import DraftSeries
from enginekiln.importer.paths import reason_to_leave_out
from enginekiln.importer.scripts.running import backups_among
from enginekiln.importer.staleness import another_release_error, signs_of_another_release
from enginekiln.patches.patching import Files


class Recorder:
    def __init__(self, draft: Draft, origin: str) -> None:
        """`origin` names the Dockerfile in each patch's header."""
        self._draft, self._origin = draft, origin
        self._contents: set[str] = set()  # The hash of each file that a step put into a package.
        self._has_copied = False
        # Changes that count only if a later step builds on them.
        self._deferred: dict[str, Files] = {}

    def record(
        self, entry: Entry, changes: Mapping[str, Files], title: str, others: Collection[str]
    ) -> None:
        """Add a patch for each changed package. `others` are the other packages' modules."""
        for name, files in changes.items():
            series = self._draft.series[name]
            self._contents |= {hashlib.sha256(f.data).hexdigest() for f in files.values() if f}
            deferred = self._deferred.setdefault(name, {})
            if not (after := _patchable(entry, series, files, deferred, others)):
                continue
            self._has_copied |= entry.step.name != "RUN" and series is self._draft.own
            edited = posixpath.splitext(posixpath.basename(min(after)))[0]
            words = title.removeprefix("patch_").replace("_", " ").strip()
            words = f"edit {edited}" if words in ("", "patch", "fix", name) else words
            header = (
                f"{words.replace('-', ' ').capitalize()}\n\n"
                f"Imported from line {entry.line} of {self._origin}, on {series.release}."
            )
            entry.patches.append(
                series.add(after, words, header, f"the patch of line {entry.line}")
            )

    def is_in_a_package(self, file: Path) -> bool:
        """Say whether a step has put a copy of this file into a package."""
        return sha256_of(file) in self._contents

    def check_copies(self, force: bool) -> None:
        """Refuse copies from another release. Call it last, as a later COPY may complete them."""
        own = self._draft.own
        files = {p: file for p, file in own.tree.changes.items() if file != own.start.get(p)}
        signs = signs_of_another_release(own.start, files).certain if self._has_copied else []
        if signs and not force:
            raise another_release_error("what the Dockerfile copies", own.tree, signs)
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
