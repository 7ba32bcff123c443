"""A release as a git work tree, with one commit for each patch."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.engines.engine import Engine
from enginekiln.engines.source import SourceTree
from enginekiln.gpu import fatbin
from enginekiln.patches.diff import Diff
from enginekiln.patches.differ import diff_trees
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.series import Patch

BRANCH = "series"
_TRAILER = re.compile(r"^Patch: *(\S[^\n/]*?) *$\n?", re.M)
# A fixed author and time, so that the same series gives the same commits.
_STAMP = "enginekiln <> 1000000000 +0000"
_LITTER = ("__pycache__", "*.pyc", "*.orig", "*.rej", "*.swp", "*~", ".*_cache", ".idea", ".vscode")


class Commit(NamedTuple):
    id: str
    parent: str
    message: str  # Without the trailer.
    patch_name: str | None


def message_of(diff: Diff) -> str:
    """A mail gives its subject and body, as with `git am`."""
    if not re.match(r"(From[ :]|Subject: )", diff.header):
        return diff.header.strip()
    body = re.split(r"^---$", diff.header.partition("\n\n")[2], flags=re.M)[0]
    return f"{diff.subject}\n\n{body}".strip()


def _commit(ref: str, message: str, files: Iterator[bytes]) -> Iterator[bytes]:
    text = encode(message)
    yield f"commit {ref}\ncommitter {_STAMP}\ndata {len(text)}\n".encode() + text + b"\n"
    yield from files


def _changes(engine: Engine, files: Files) -> Iterator[bytes]:
    for path, file in files.items():
        name = encode('"{}"'.format(engine.repository_path(path).replace('"', '\\"')))
        if file is None:
            yield b"D %s\n" % name
        else:
            mode = b"755" if file.executable else b"644"
            yield b"M %s inline %s\ndata %d\n%s\n" % (mode, name, len(file.data), file.data)


def _release_files(source: SourceTree) -> Iterator[bytes]:
    for path in source.paths:
        wanted = not fatbin.is_library(path) and ".dist-info/" not in path
        if wanted and (file := source.get(path)) and b"\0" not in file.data[:8000]:
            yield from _changes(source.engine, {path: file})


class WorkTree(NamedTuple):
    folder: Path

    @property
    def exists(self) -> bool:
        return (self.folder / ".git").is_dir()

    @property
    def head(self) -> str:
        return git.text(self.folder, "rev-parse", "HEAD")

    @property
    def root(self) -> str:
        """The commit of the release that HEAD is built on."""
        return git.text(self.folder, "rev-list", "--max-parents=0", "HEAD")

    def create(self) -> None:
        if self.folder.exists() and any(self.folder.iterdir()):
            raise InputError(f"{self.folder} holds other files. Move them away.")
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder.parent / ".gitignore").write_text("*\n")
        git.create(self.folder)
        (self.folder / ".git/info/exclude").write_text("".join(f"{name}\n" for name in _LITTER))

    def record(self, source: SourceTree, patches: list[Patch]) -> tuple[str, str]:
        """Write the commits, and leave the files alone. Gives the first commit and the last."""
        ref, tree = "refs/enginekiln/recorded", PatchedTree(source)
        stream = [f"reset {ref}\n".encode(), *_commit(ref, str(source), _release_files(source))]
        for patch in patches:
            files = tree.result_of(patch)
            tree.changes.update(files)
            message = f"{message_of(patch.diff)}\n\nPatch: {patch.name}\n".lstrip()
            stream += _commit(ref, message, _changes(source.engine, files))
        options = ("-c", "core.compression=1", "fast-import", "--quiet", "--force")
        git.output(self.folder, *options, stdin=b"".join(stream))
        commits = git.text(self.folder, "rev-list", ref).split()
        git.output(self.folder, "tag", "--force", str(source).replace(" ", "-"), commits[-1])
        return commits[-1], commits[0]

    def check_out(self, commit: str) -> None:
        git.output(self.folder, "checkout", "--quiet", "-B", BRANCH, commit)

    def rebase(self, old_root: str, new_root: str) -> None:
        """A conflict leaves the rebase in progress."""
        options = ("--merge", "--empty=drop", "--onto", new_root, old_root)
        result = git.run(self.folder, "-c", "merge.conflictStyle=diff3", "rebase", *options)
        if result.returncode and not self.is_rebasing:
            raise InputError(f"git cannot rebase {self.folder}: {decode(result.stderr).strip()}")

    @property
    def is_rebasing(self) -> bool:
        return any(
            (self.folder / ".git" / name).exists() for name in ("rebase-merge", "rebase-apply")
        )

    def conflict(self) -> tuple[str, list[str]]:
        """The patch at which a rebase has stopped, and its files that are not resolved."""
        message = decode(git.run(self.folder, "log", "-1", "--format=%B", "REBASE_HEAD").stdout)
        files = git.text(self.folder, "diff", "--name-only", "--diff-filter=U").splitlines()
        return next(iter(_TRAILER.findall(message)), "a patch"), files

    def uncommitted(self) -> list[str]:
        """Upstream's .gitignore hides folders that its wheel ships, so it is not read."""
        changed = git.text(self.folder, "diff", "--name-only", "HEAD").splitlines()
        new = git.text(self.folder, "ls-files", "--others", "--exclude-from=.git/info/exclude")
        return changed + new.splitlines()

    def commits(self) -> list[Commit]:
        log = git.text(self.folder, "log", "--reverse", "-z", "--format=%H %P%n%B")
        commits = []
        for entry in log.strip("\0").split("\0")[1:]:
            line, _, message = entry.partition("\n")
            own, *parents = line.split()
            if len(parents) != 1:
                raise InputError(
                    f"{self.folder} has a merge commit, which a series cannot. Use git rebase."
                )
            name = next(iter(_TRAILER.findall(message)), None)
            commits.append(Commit(own, parents[0], _TRAILER.sub("", message).strip(), name))
        return commits

    def edits(self, commit: Commit) -> bytes:
        return diff_trees(self.folder, commit.parent, commit.id)
