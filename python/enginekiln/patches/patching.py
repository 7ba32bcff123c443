"""Applies patches to a source tree: in order, whole, and with no fuzz."""

import tempfile
import warnings
from pathlib import Path

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.engines.engine import Role
from enginekiln.engines.source import File, SourceTree
from enginekiln.patches.diff import Diff, FileDiff
from enginekiln.patches.mismatch import Mismatch, find_mismatch
from enginekiln.patches.series import Patch

Files = dict[str, File | None]
_NOT_IN_A_WHEEL = {Role.UNSHIPPED, Role.OTHER_DEVICE}


class PatchConflictError(InputError):
    def __init__(self, patch: Patch, tree: SourceTree, mismatch: Mismatch) -> None:
        super().__init__(
            f"{patch.source} does not apply to {tree}.\n{mismatch}\n"
            "`enginekiln check` shows how every patch fits, and `upgrade` merges a lane's patches."
        )
        self.mismatch = mismatch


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
        """The patch in this tree's paths, less the parts of the repository that the tree lacks."""
        engine = self.source.engine
        files = []
        for file in patch.diff.files:
            old, new = (path and engine.tree_path(path) for path in (file.old, file.new))
            moved = file._replace(old=old, new=new)
            if self.source.sdist or {*map(engine.role, moved.paths)} - _NOT_IN_A_WHEEL:
                files.append(moved)
        return patch.diff._replace(files=tuple(files))

    def result_of(self, patch: Patch) -> Files:
        """The files as the patch leaves them. The tree itself does not change."""
        diff = self.localize(patch)
        before = {path: self.get(path) for path in diff.paths}
        after = git_apply(diff, before)
        if isinstance(after, str):
            raise PatchConflictError(patch, self.source, _explain(diff, before, after))
        return after

    def commit(self, patch: Patch, files: Files) -> None:
        for path, file in files.items():
            if file and path.endswith((".py", ".pyi")) and (error := _syntax_error(path, file)):
                original = self.source.get(path)
                # A file in newer syntax than this Python's is not the patch's fault.
                if not (original and _syntax_error(path, original)):
                    raise InputError(
                        f"{patch.source} leaves {path} invalid as Python: {error}. "
                        "Correct the patch."
                    )
        self.changes.update(files)


def git_apply(diff: Diff, before: Files) -> Files | str:
    """The resulting files, or git's complaint."""
    if not diff.files:
        return {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, file in before.items():
            if file:
                write_file(folder / path, file)
        result = git.run(folder, "apply", "--whitespace=nowarn", "-", stdin=diff.render())
        if result.returncode:
            return decode(result.stderr).strip().rpartition("error: ")[2]
        return {path: read_file(folder / path) for path in before}


def write_file(path: Path, file: File) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file.data)
    path.chmod(0o755 if file.executable else 0o644)


def read_file(path: Path) -> File | None:
    return File(path.read_bytes(), bool(path.stat().st_mode & 0o100)) if path.is_file() else None


def _explain(diff: Diff, before: Files, complaint: str) -> Mismatch:
    # A mail series may edit a file twice, so follow the files as they change.
    files = dict(before)
    for file in diff.files:
        result = git_apply(Diff("", (file,)), {path: files[path] for path in file.paths})
        if isinstance(result, str):
            return _mismatch_of(file, files) or Mismatch(file.path, result)
        files |= result
    return Mismatch(diff.files[0].path, complaint)


def _mismatch_of(diff: FileDiff, files: Files) -> Mismatch | None:
    old = files[diff.old] if diff.old else None
    return find_mismatch(diff, old.data if old else None, files[diff.path] is not None)


def _syntax_error(path: str, file: File) -> str | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            compile(file.data, path, "exec", dont_inherit=True)
        except SyntaxError as error:
            return f"line {error.lineno}: {error.msg}"
        except (ValueError, RecursionError, MemoryError) as error:
            return str(error)
    return None
