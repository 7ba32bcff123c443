"""Applies patches to a source tree with git: in order, completely, and with no fuzz."""

import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.engines.engine import Role
from enginekiln.engines.source import File, SourceTree
from enginekiln.patches.diff import Diff, FileDiff
from enginekiln.patches.mismatch import Mismatch
from enginekiln.patches.replay import replay
from enginekiln.patches.series import Patch

# Files by path. None stands for a file that does not exist.
Files = dict[str, File | None]
_NOT_IN_A_WHEEL = {Role.UNSHIPPED, Role.OTHER_DEVICE}


class PatchConflictError(InputError):
    """A patch does not apply to the tree."""

    def __init__(self, patch: Patch, tree: SourceTree, mismatch: Mismatch) -> None:
        super().__init__(
            f"{patch.source} does not apply to {tree}.\n{mismatch}\n"
            "`enginekiln check` shows how every patch fits, and `upgrade` merges a lane's patches."
        )


class PatchedTree:
    """A source tree with changes held in memory."""

    def __init__(self, source: SourceTree) -> None:
        self.source = source
        self.changes: Files = {}

    def get(self, path: str) -> File | None:
        return self.changes[path] if path in self.changes else self.source.get(path)

    def apply(self, patch: Patch) -> None:
        self.commit(patch, self.result_of(patch))

    def localize(self, patch: Patch) -> Diff:
        """Translate a patch's repository paths into this tree's paths.

        A tree with no sdist has only what the wheel ships, so changes to other files are dropped.
        """
        engine = self.source.engine
        files = []
        for file in patch.diff.files:
            old, new = (path and engine.tree_path(path) for path in (file.old, file.new))
            moved = file._replace(old=old, new=new)
            if self.source.sdist or {*map(engine.role, moved.paths)} - _NOT_IN_A_WHEEL:
                files.append(moved)
        return patch.diff._replace(files=tuple(files))

    def result_of(self, patch: Patch) -> Files:
        """Return the files that a patch touches, as it leaves them. The tree is unchanged."""
        diff = self.localize(patch)
        before = {path: self.get(path) for path in diff.paths}
        expected = replay(diff.files, before)
        if isinstance(expected, Mismatch):
            raise PatchConflictError(patch, self.source, expected)
        if clash := self._file_and_folder_clash(before, expected):
            raise InputError(
                f"{patch.source} would make {clash} both a file and a folder. Rename one of them."
            )
        after = git_apply(diff, before)
        if isinstance(after, str):
            raise InputError(f"git cannot apply {patch.source} to {self.source}: {after}")
        if wrong := [path for path in before if after[path] != expected[path]]:
            raise InputError(
                f"git did not leave {wrong[0]} as {patch.source} says. Check the git on PATH, and "
                f"that {tempfile.gettempdir()} keeps modes and the case of names, or set TMPDIR."
            )
        return after

    def _file_and_folder_clash(self, before: Files, after: Files) -> str | None:
        """Find a path that the patch would make both a file and a folder.

        git cannot find this, because it is given only the files that the patch names.
        """
        added = {path for path, file in after.items() if file and not before[path]}
        if not added:
            return None
        changes = self.changes | after
        paths = {path for path in (*self.source.paths, *changes) if changes.get(path, True)}
        for path in sorted(added):
            for parent in map(str, Path(path).parents):
                if parent in paths:
                    return parent
        folders = tuple(f"{path}/" for path in added)
        inside = [path for path in paths if path.startswith(folders)]
        return next((f[:-1] for f in sorted(folders) for p in inside if p.startswith(f)), None)

    def commit(self, patch: Patch, files: Files) -> None:
        """Take a patch's resulting files into the tree, unless it broke Python syntax."""
        for path, file in files.items():
            if file and path.endswith((".py", ".pyi")) and (error := _syntax_error(path, file)):
                original = self.source.get(path)
                # A file in newer syntax than this Python's is not the patch's fault.
                if not (original and _syntax_error(path, original)):
                    raise InputError(
                        f"{patch.source} leaves {path} invalid as Python: {error}. "
                        "Correct the patch or, if that syntax is newer than Python "
                        f"{sys.version_info.major}.{sys.version_info.minor}, run enginekiln with a "
                        "Python that knows it."
                    )
        self.changes.update(files)


def git_apply(diff: Diff, before: Files) -> Files | str:
    """Apply a diff with git in a scratch folder. Return the files, or git's error message."""
    files = dict(before)
    for batch in _batches(diff.files):
        options = ["--unidiff-zero"] if any(map(_lacks_context, batch.files)) else []
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for path in batch.paths:
                if file := files[path]:
                    write_file(folder / path, file)
            result = git.run(folder, "apply", "--whitespace=nowarn", *options, stdin=batch.render())
            if result.returncode:
                return decode(result.stderr).strip().rpartition("error: ")[2]
            files |= {path: read_file(folder / path) for path in batch.paths}
    return files


def _batches(files: tuple[FileDiff, ...]) -> Iterator[Diff]:
    """Split a diff into parts that one run of `git apply` gets right.

    No part names a file twice, or mixes hunks that have context with hunks that have none.
    """
    batch: list[FileDiff] = []
    paths, kinds = set[str](), set[bool]()
    for file in files:
        kind = {_lacks_context(file)} if file.hunks and file.old and file.new else set()
        if paths.intersection(file.paths) or len(kinds | kind) > 1:
            yield Diff("", tuple(batch))
            batch, paths, kinds = [], set(), set()
        batch.append(file)
        paths.update(file.paths)
        kinds |= kind
    if batch:
        yield Diff("", tuple(batch))


def _lacks_context(file: FileDiff) -> bool:
    return bool(file.old and file.new) and not all(hunk.has_context for hunk in file.hunks)


def write_file(path: Path, file: File) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file.data)
    path.chmod(0o755 if file.executable else 0o644)


def read_file(path: Path) -> File | None:
    return File(path.read_bytes(), bool(path.stat().st_mode & 0o100)) if path.is_file() else None


def _syntax_error(path: str, file: File) -> str | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            compile(file.data, path, "exec", dont_inherit=True)
        except SyntaxError as error:
            return f"line {error.lineno}: {error.msg}"
        except (ValueError, RecursionError, MemoryError) as error:
            return str(error)
    return None
