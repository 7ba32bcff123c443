"""Imports a diff as people save them: with any path prefix, wrong counts or no line numbers."""

import re
from collections.abc import Iterable

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, warn
from enginekiln.base.text import decode, decode_saved, encode, lines_of
from enginekiln.engines.engine import SITE, Role
from enginekiln.engines.external import EXTERNALS, External
from enginekiln.engines.source import File
from enginekiln.importer.change import Change
from enginekiln.importer.hunks import MisfitError, place_hunks
from enginekiln.importer.paths import Locator, reason_to_leave_out, refuse_other_packages
from enginekiln.patches.diff import Diff, FileDiff
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.mismatch import places
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.replay import store_result

_CODE_SUFFIXES = (".py", ".pth", ".cu", ".cuh", ".h")
# Python runs these when it starts, and only if they are beside the packages.
_START_UP_FILE = re.compile(r"[^/]*\.pth|(site|user)customize\.py")


def import_diff(tree: PatchedTree, data: bytes, name: str, force: bool) -> Change:
    """Apply the diff in `data` to the tree. `name` is what messages call it.

    With `force`, its changes to other packages are left out. Otherwise they are refused.
    """
    diff = read_diff(data, name, recount=True)
    external = _repository_of(diff)
    is_pinned = external and tree.get(external.build_file)
    if external and is_pinned and not _has_paths_of(external, tree.source.paths):
        diff = _moved_into(external, diff)
    applier = _Applier(tree, may_fuzz=True)
    try:
        files = applier.apply(diff.files)
    except MisfitError as error:
        if not _fits_backwards(tree, diff.files):
            raise InputError(f"{name} does not fit {tree.source}.\n{error}") from None
        raise InputError(
            f"{name} is reversed, or {tree.source} and the series have it already: it fits "
            "only backwards. If it is reversed, swap the two sides and make it again."
        ) from None
    # With fuzz, a diff that is cut off inside its last line of context would still apply.
    if applier.last_is_fuzzy and not decode_saved(data, name).endswith(("\n", "\r")):
        raise InputError(f"{name} is cut off in its last hunk. Get it again.")
    if not force:
        refuse_other_packages(tree.source, applier.left_out, name)
    for path in applier.left_out:
        warn(f"the wheel of {tree.source} does not hold {path}, so its hunks are left out")
    for remark in applier.remarks:
        note(f"{remark}. The stored patch is exact, so read it")
    return Change(files, diff.header)


def paths_in(data: bytes) -> list[str]:
    """List the files of the source tree that a diff may change, or none if it is no diff."""
    try:
        diff = read_diff(data, "", recount=True)
    except InputError:
        return []
    external = _repository_of(diff)
    return (_moved_into(external, diff) if external else diff).paths


def _repository_of(diff: Diff) -> External | None:
    """Tell by its paths if a diff was made in another repository, such as FlashAttention's."""
    return next((x for x in EXTERNALS if _has_paths_of(x, diff.paths)), None)


def _has_paths_of(external: External, paths: Iterable[str]) -> bool:
    return any(path.startswith(external.own_prefixes) for path in paths)


def _moved_into(external: External, diff: Diff) -> Diff:
    def moved(path: str | None) -> str | None:
        return external.folder + path if path and path.startswith(external.parts) else path

    files = (file._replace(old=moved(file.old), new=moved(file.new)) for file in diff.files)
    return diff._replace(files=tuple(files))


def _fits_backwards(tree: PatchedTree, files: tuple[FileDiff, ...]) -> bool:
    try:
        _Applier(tree, may_fuzz=False).apply(tuple(map(_reversed, reversed(files))))
    except MisfitError:
        return False
    return True


def _reversed(file: FileDiff) -> FileDiff:
    return file._replace(old=file.new, new=file.old, hunks=tuple(h.reversed() for h in file.hunks))


class _Applier:
    """Finds the file in the tree that each part of a diff means, and applies the hunks to it."""

    def __init__(self, tree: PatchedTree, may_fuzz: bool) -> None:
        self._tree, self._locator, self._may_fuzz = tree, Locator(tree), may_fuzz
        self.left_out: list[str] = []  # The diff's paths that no wheel holds.
        self.remarks: list[str] = []
        self.last_is_fuzzy = self._is_for_site = False
        self._files: Files = {}
        self._placed: dict[str, str] = {}  # Where each new file went, by its path in the diff.

    def apply(self, diffs: tuple[FileDiff, ...]) -> Files:
        for diff in diffs:
            if diff.old and len(found := self._locator.candidates(diff.old)) == 1:
                self._locator.learn(diff.old, found[0])
        # A diff that adds a start-up file at its top is one of site-packages.
        added = (self._locator.place(diff.path) or diff.path for diff in diffs if _is_new(diff))
        self._is_for_site = any(map(_START_UP_FILE.fullmatch, added))
        for diff in diffs:
            if self._is_shipped(diff):
                self._apply(diff)
            else:
                self.left_out.append(diff.path)
        return self._files

    def _get(self, path: str) -> File | None:
        return self._files[path] if path in self._files else self._tree.get(path)

    def _is_shipped(self, diff: FileDiff) -> bool:
        """Say whether a change to this file can have any effect on a wheel."""
        engine = self._tree.source.engine
        found = self._locator.candidates(diff.paths[0])
        paths = found or [engine.tree_path(diff.path)]
        if all(reason_to_leave_out(self._tree.source, path) for path in paths):
            return False
        roles = set(map(engine.role, paths))
        # A top-level file that is no code, such as a Dockerfile, belongs to the repository.
        loose = "/" not in diff.path and not diff.path.endswith(_CODE_SUFFIXES)
        return not (roles == {Role.UNKNOWN} and (found or loose))

    def _apply(self, diff: FileDiff) -> None:
        # Some tools write a new file as an edit of an empty one, with no /dev/null.
        is_new = diff.old == diff.new and _only_adds(diff) and not self._existing_files(diff)
        old = None if diff.old is None or is_new else self._choose(diff)
        new = old if diff.new == diff.old and old else diff.new and self._place_new_file(diff.new)
        file = self._get(old) if old else None
        if new and new != old and self._get(new):
            raise MisfitError(f"{new}: the patch adds this file, which exists already.")
        lines = lines_of(decode(file.data)) if file else []
        placed = place_hunks(old or new or "", lines, diff.hunks, self._may_fuzz)
        self.remarks += placed.remarks
        self.last_is_fuzzy = placed.last_is_fuzzy
        if new is None and placed.lines and diff.hunks:
            raise MisfitError(f"{old}: the patch deletes this file, which has more lines now.")
        located = diff._replace(old=old, new=new)
        store_result(located, file, encode("".join(placed.lines)), self._files)

    def _existing_files(self, diff: FileDiff) -> list[str]:
        """List the existing files that the diff's path may mean."""
        names = list(filter(None, (diff.old, diff.alias)))
        earlier = [self._placed[name] for name in names if name in self._placed]
        found = earlier or next(filter(None, map(self._locator.candidates, names)), [])
        return [path for path in found if self._get(path)]

    def _choose(self, diff: FileDiff) -> str:
        """Choose the one file that the diff edits. If its path fits several, its hunks decide."""
        found = self._existing_files(diff)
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

    def _place_new_file(self, path: str) -> str:
        """Choose the path in the tree for a file that the diff adds."""
        engine, place = self._tree.source.engine, self._locator.place(path)
        if self._is_for_site and (not place or engine.role(place) is Role.UNKNOWN):
            place = SITE + (place or path)
        if not place:
            raise MisfitError(
                f"{path}: where this new file goes is ambiguous. Start it with {engine.package}/ "
                f"or, to put it beside the package, with {SITE}."
            )
        self._placed[path] = place
        return place


def _is_new(diff: FileDiff) -> bool:
    return not diff.old or _only_adds(diff)


def _only_adds(diff: FileDiff) -> bool:
    return len(diff.hunks) == 1 and not diff.hunks[0].before and not diff.hunks[0].start
