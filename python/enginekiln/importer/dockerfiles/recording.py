"""Makes a patch for each package that a step has changed."""

import hashlib
import posixpath
from collections.abc import Collection, Mapping
from pathlib import Path

from enginekiln.base.reporting import warn
from enginekiln.engines.engine import SITE
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.draft import Draft, Series
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.paths import reason_to_leave_out
from enginekiln.importer.scripts.running import backups_among
from enginekiln.importer.staleness import signs_of_another_release
from enginekiln.patches.patching import Files


class Recorder:
    def __init__(self, draft: Draft, origin: str) -> None:
        """`origin` names the Dockerfile in each patch's header."""
        self._draft, self._origin = draft, origin
        self._contents: set[bytes] = set()
        self._has_copied = False
        self._spare: dict[str, Files] = {}  # What counts only if a later step builds on it.

    def record(
        self, entry: Entry, changes: Mapping[str, Files], title: str, others: Collection[str]
    ) -> None:
        """`others` are the modules of the runtime's other packages."""
        for name, files in changes.items():
            series = self._draft.series[name]
            self._contents |= {hashlib.sha256(f.data).digest() for f in files.values() if f}
            if not (after := _kept(entry, series, files, self._spare.setdefault(name, {}), others)):
                continue
            self._has_copied |= entry.step.name != "RUN" and series is self._draft.own
            edited = posixpath.splitext(posixpath.basename(min(after)))[0]
            words = title.removeprefix("patch_").replace("_", " ").strip()
            words = f"edit {edited}" if words in ("", "patch", "fix", name) else words
            header = (
                f"{words.replace('-', ' ').capitalize()}\n\n"
                f"Imported from line {entry.line} of {self._origin}, on {series.release}."
            )
            entry.patches.append(series.add(after, words, header))

    def has_taken(self, file: Path) -> bool:
        """Whether a step has put a copy of it into a package."""
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest() in self._contents

    def warn_of_stale_copies(self) -> None:
        """Only at the end, as one COPY may bring what another's files import."""
        own = self._draft.own
        files = {p: file for p, file in own.tree.changes.items() if file != own.start.get(p)}
        certain, _ = signs_of_another_release(own.start, files) if self._has_copied else ([], [])
        for sign in certain[:10]:
            warn(f"the copied files may be made for another release: {sign}")


def _kept(
    entry: Entry, series: Series, files: Files, aside: Files, others: Collection[str]
) -> Files:
    """The files that change. The entry names the others, some of which wait `aside`."""
    tree = series.tree
    changed = {path: file for path, file in (aside | files).items() if file != tree.get(path)}
    if changed.get(f"{tree.source.engine.package}/__init__.py", "kept") is None:
        entry.leave(f"it deletes {series.release}, which counts only if a later line refills it")
        aside.update(changed)
        return {}
    spare = backups_among(tree, changed)
    aside.clear()
    aside.update({path: changed.pop(path) for path in spare})
    spare = [path for path in spare if path in files]
    hidden = [p for p, file in changed.items() if file and "/." in f"/{p}" and not tree.get(p)]
    for paths, text in ((spare, "backups"), (hidden, "hidden files")):
        if paths:
            entry.explain(f"{text} stay out: {listing(paths)}")
    if rejects := [path for path in spare if path.endswith(".rej")]:
        entry.leave(f"the hunks in {listing(rejects)}, which did not fit")
    reasons: dict[str, list[str]] = {}
    for path in (path for path in changed if path not in hidden):
        top = path.removeprefix(SITE).partition("/")[0]
        foreign = f"it belongs to {top}" if path.startswith(SITE) and top in others else ""
        reasons.setdefault(reason_to_leave_out(tree.source, path) or foreign, []).append(path)
    kept = reasons.pop("", [])
    for reason, paths in reasons.items():
        entry.leave(f"what it does to {listing(paths)}, as {reason}")
    return {path: changed[path] for path in kept}
