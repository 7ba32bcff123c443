"""Applies a diff as it was saved: any path prefix, wrong counts, or no line numbers."""

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.base.text import decode, encode, lines_of
from enginekiln.commands.importing.change import Change
from enginekiln.commands.importing.paths import Locator
from enginekiln.engines.engine import Role
from enginekiln.engines.source import File
from enginekiln.patches.diff import FileDiff, Hunk
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.mismatch import hunk_mismatch, places
from enginekiln.patches.patching import Files, PatchedTree

# With several places to go, a hunk's line number must point at one this much more nearly.
_CLEARLY_NEARER = 4


class MisfitError(Exception):
    pass


def import_diff(tree: PatchedTree, data: bytes, source: str) -> Change:
    diff = read_diff(data, source, recount=True)
    try:
        return Change(_Applier(tree).apply(diff.files), diff.header)
    except MisfitError as error:
        backwards = tuple(map(_reversed, reversed(diff.files)))
        try:
            _Applier(tree, quiet=True).apply(backwards)
        except MisfitError:
            raise InputError(f"{source} does not fit {tree.source}.\n{error}") from None
        raise InputError(
            f"{source} is reversed, or {tree.source} and the series have it already: it fits "
            "only backwards. If it is reversed, swap the two sides and make it again."
        ) from None


def _reversed(file: FileDiff) -> FileDiff:
    return file._replace(old=file.new, new=file.old, hunks=tuple(h.reversed() for h in file.hunks))


class _Applier:
    def __init__(self, tree: PatchedTree, quiet: bool = False) -> None:
        self._tree, self._locator, self._quiet = tree, Locator(tree), quiet
        self._files: Files = {}
        self._placed: dict[str, str] = {}

    def apply(self, diffs: tuple[FileDiff, ...]) -> Files:
        for diff in diffs:
            if diff.old and len(found := self._locator.candidates(diff.old)) == 1:
                self._locator.learn(diff.old, found[0])
        for diff in diffs:
            if self._is_shipped(diff):
                self._apply(diff)
            elif not self._quiet:
                warn(f"no wheel holds {diff.path}, so its hunks are left out")
        return self._files

    def _get(self, path: str) -> File | None:
        return self._files[path] if path in self._files else self._tree.get(path)

    def _is_shipped(self, diff: FileDiff) -> bool:
        engine = self._tree.source.engine
        found = self._locator.candidates(diff.paths[0])
        roles = {engine.role(path) for path in found or [engine.tree_path(diff.path)]}
        if roles <= {Role.UNSHIPPED, Role.PACKAGING}:
            return False
        # Such as a Dockerfile.
        loose = "/" not in diff.path and not diff.path.endswith((".py", ".cu", ".cuh", ".h"))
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
        lines = _patched(old or new or "", lines_of(decode(file.data)) if file else [], diff.hunks)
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
        if not (place := self._locator.place(path)):
            package = self._tree.source.engine.package
            raise MisfitError(
                f"{path}: where this new file goes is ambiguous. Start it with {package}/."
            )
        self._placed[path] = place
        return place


def _only_adds(diff: FileDiff) -> bool:
    return len(diff.hunks) == 1 and not diff.hunks[0].before and not diff.hunks[0].start


def _patched(path: str, lines: list[str], hunks: tuple[Hunk, ...]) -> list[str]:
    shift, done = 0, 0
    for number, hunk in enumerate(hunks, 1):
        at = _position(path, number, hunk, lines, shift, done)
        lines = lines[:at] + hunk.after + lines[at + len(hunk.before) :]
        done = at + len(hunk.after)
        if hunk.start is not None:
            shift = done - (hunk.start - bool(hunk.before) + len(hunk.before))
    return lines


def _position(path: str, number: int, hunk: Hunk, lines: list[str], shift: int, done: int) -> int:
    stated = None if hunk.start is None else hunk.start - bool(hunk.before) + shift
    if not hunk.before:
        if lines and (stated is None or stated > len(lines)):
            raise MisfitError(f"{path}: hunk {number} is ambiguous: it has no context. Add some.")
        return stated if lines and stated else 0
    found = places(lines, hunk.before)
    found = [at for at in found if at >= done] or found
    if not found:
        raise MisfitError(
            f"{hunk_mismatch(path, number, hunk, lines)}\n"
            "Import it on the release that it was written for, and after the patches that it needs."
        )
    if len(found) == 1:
        return found[0]
    if stated is not None:
        best, second, *_ = sorted(found, key=lambda at: abs(at - stated))
        if _CLEARLY_NEARER * abs(best - stated) < abs(second - stated):
            return best
    where = ", ".join(str(at + 1) for at in found[:8])
    raise MisfitError(
        f"{path}: hunk {number} is ambiguous: it fits at lines {where}. "
        "Give it more context, or its line number."
    )
