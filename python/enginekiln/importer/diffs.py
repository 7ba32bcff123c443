"""Applies a diff as it was saved: any path prefix, wrong counts, or no line numbers."""

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, warn
from enginekiln.base.text import decode, decode_saved, encode, lines_of
from enginekiln.engines.engine import SITE, Role
from enginekiln.engines.source import File
from enginekiln.importer.change import Change
from enginekiln.importer.hunks import MisfitError, place_hunks
from enginekiln.importer.paths import Locator, reason_to_leave_out
from enginekiln.patches.diff import FileDiff
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.mismatch import places
from enginekiln.patches.patching import Files, PatchedTree


def import_diff(tree: PatchedTree, data: bytes, source: str) -> Change:
    diff = read_diff(data, source, recount=True)
    applier = _Applier(tree, may_fuzz=True)
    try:
        files = applier.apply(diff.files)
    except MisfitError as error:
        if not _fits_backwards(tree, diff.files):
            raise InputError(f"{source} does not fit {tree.source}.\n{error}") from None
        raise InputError(
            f"{source} is reversed, or {tree.source} and the series have it already: it fits "
            "only backwards. If it is reversed, swap the two sides and make it again."
        ) from None
    # Fuzz would forgive half a line of context.
    if applier.last_is_fuzzy and not decode_saved(data, source).endswith(("\n", "\r")):
        raise InputError(f"{source} is cut off in its last hunk. Get it again.")
    for path in applier.left_out:
        warn(f"no wheel holds {path}, so its hunks are left out")
    for remark in applier.remarks:
        note(f"{remark}. The stored patch is exact, so read it")
    return Change(files, diff.header)


def _fits_backwards(tree: PatchedTree, files: tuple[FileDiff, ...]) -> bool:
    try:
        _Applier(tree, may_fuzz=False).apply(tuple(map(_reversed, reversed(files))))
    except MisfitError:
        return False
    return True


def _reversed(file: FileDiff) -> FileDiff:
    return file._replace(old=file.new, new=file.old, hunks=tuple(h.reversed() for h in file.hunks))


class _Applier:
    def __init__(self, tree: PatchedTree, may_fuzz: bool) -> None:
        self._tree, self._locator, self._may_fuzz = tree, Locator(tree), may_fuzz
        self.left_out: list[str] = []
        self.remarks: list[str] = []
        self.last_is_fuzzy = self._is_for_site = False
        self._files: Files = {}
        self._placed: dict[str, str] = {}

    def apply(self, diffs: tuple[FileDiff, ...]) -> Files:
        # Only in site-packages does such a file mean anything, so the diff starts there.
        self._is_for_site = any(d.path.endswith(".pth") and "/" not in d.path for d in diffs)
        for diff in diffs:
            if diff.old and len(found := self._locator.candidates(diff.old)) == 1:
                self._locator.learn(diff.old, found[0])
        for diff in diffs:
            if self._is_shipped(diff):
                self._apply(diff)
            else:
                self.left_out.append(diff.path)
        return self._files

    def _get(self, path: str) -> File | None:
        return self._files[path] if path in self._files else self._tree.get(path)

    def _is_shipped(self, diff: FileDiff) -> bool:
        engine = self._tree.source.engine
        found = self._locator.candidates(diff.paths[0])
        paths = found or [engine.tree_path(diff.path)]
        if all(reason_to_leave_out(self._tree.source, path) for path in paths):
            return False
        roles = set(map(engine.role, paths))
        # Such as a Dockerfile.
        loose = "/" not in diff.path and not diff.path.endswith(
            (".py", ".pth", ".cu", ".cuh", ".h")
        )
        return not (roles == {Role.UNKNOWN} and (found or loose))

    def _apply(self, diff: FileDiff) -> None:
        is_new = diff.old is None or (
            diff.old == diff.new and _only_adds(diff) and not self._found(diff)
        )
        old = None if is_new else self._choose(diff)
        new = old if diff.new == diff.old and old else diff.new and self._place(diff.new)
        file = self._get(old) if old else None
        if new and new != old and self._get(new):
            raise MisfitError(f"{new}: the patch adds this file, which exists already.")
        lines = lines_of(decode(file.data)) if file else []
        lines, remarks, self.last_is_fuzzy = place_hunks(
            old or new or "", lines, diff.hunks, self._may_fuzz
        )
        self.remarks += remarks
        if new is None and lines and diff.hunks:
            raise MisfitError(f"{old}: the patch deletes this file, which has more lines now.")
        if old and not diff.copied:
            self._files[old] = None
        if new:
            executable = (
                bool(file and file.executable) if diff.executable is None else diff.executable
            )
            self._files[new] = File(encode("".join(lines)), executable)

    def _found(self, diff: FileDiff) -> list[str]:
        names = list(filter(None, (diff.old, diff.alias)))
        earlier = [self._placed[name] for name in names if name in self._placed]
        found = earlier or next(filter(None, map(self._locator.candidates, names)), [])
        return [path for path in found if self._get(path)]

    def _choose(self, diff: FileDiff) -> str:
        found = self._found(diff)
        if not found:
            raise MisfitError(
                f"{diff.old}: there is no such file. Import it on the release, or the package, "
                "that it was written for."
            )
        fitting = [path for path in found if len(found) == 1 or self._fits(path, diff)]
        if len(fitting) == 1:
            return fitting[0]
        cause = "is ambiguous: its hunks fit" if fitting else "fits none of"
        raise MisfitError(
            f"{diff.old} {cause} {', '.join((fitting or found)[:6])}. Give it its whole path."
        )

    def _fits(self, path: str, diff: FileDiff) -> bool:
        file = self._get(path)
        lines = lines_of(decode(file.data)) if file else []
        return all(places(lines, hunk.before) for hunk in diff.hunks if hunk.before)

    def _place(self, path: str) -> str:
        if not (place := self._locator.place(path) or (SITE + path) * self._is_for_site):
            package = self._tree.source.engine.package
            raise MisfitError(
                f"{path}: where this new file goes is ambiguous. Start it with {package}/."
            )
        self._placed[path] = place
        return place


def _only_adds(diff: FileDiff) -> bool:
    return len(diff.hunks) == 1 and not diff.hunks[0].before and not diff.hunks[0].start
