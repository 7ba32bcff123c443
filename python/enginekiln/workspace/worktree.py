"""A release as a git work tree, with one commit for each patch."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, document, git
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.base.text import decode, encode
from enginekiln.base.transaction import Writes, write_all
from enginekiln.engines.engine import Engine
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.elf import is_library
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


class Sync(NamedTuple):
    """When the series and the work tree last agreed."""

    series: str  # A digest of the release and the folder.
    root: str
    head: str
    # While a command has git change the files: the branch to go back to if it does not finish.
    moving: str = ""

    def render(self) -> bytes:
        return document.render({key: value for key, value in self._asdict().items() if value})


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
        wanted = not is_library(path) and ".dist-info/" not in path
        if wanted and (file := source.get(path)) and b"\0" not in file.data[:8000]:
            yield from _changes(source.engine, {path: file})


def _names(listing: bytes) -> list[str]:
    return list(dict.fromkeys(decode(listing).split("\0")[:-1]))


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

    @property
    def sync_file(self) -> Path:
        return self.folder / ".git/enginekiln.json"

    @property
    def sync(self) -> Sync | None:
        def build(fields: document.Fields) -> Sync:
            return Sync(fields["series"], fields["root"], fields["head"], fields.get("moving", ""))

        path = self.sync_file
        return document.parse(path.read_bytes(), str(path), build) if path.exists() else None

    def in_sync_with(self, digest: str) -> Writes:
        return {self.sync_file: Sync(digest, self.root, self.head).render()}

    @contextmanager
    def creating(self) -> Iterator["WorkTree"]:
        """Yield an empty repository, which takes this one's place if the block succeeds."""
        if self.folder.exists() and any(self.folder.iterdir()):
            raise InputError(f"{self.folder} holds other files. Move them away.")
        atomic.write_bytes(self.folder.parent / ".gitignore", b"*\n")
        with atomic.replacing(self.folder.resolve()) as scratch:
            scratch.mkdir()
            git.create(scratch)
            (scratch / ".git/info/exclude").write_text("".join(f"{name}\n" for name in _LITTER))
            yield WorkTree(scratch)

    def start_moving(self) -> None:
        """Until its state is written anew, `move_back` undoes what happens to a saved work tree."""
        if sync := self.sync:
            branch = git.text(self.folder, "branch", "--show-current") or "HEAD"
            write_all({self.sync_file: sync._replace(moving=branch).render()})

    def move_back(self, keep: bool) -> None:
        """With `keep`, what it holds goes on a branch, as someone may have worked in it since."""
        if not ((sync := self.sync) and sync.moving):
            return
        private = self.folder / ".git"
        for lock in [*private.glob("*.lock"), *private.glob("refs/**/*.lock")]:
            lock.unlink()
        # The files of a half-done checkout go only if git knows them.
        git.output(self.folder, "add", "--update")
        git.output(self.folder, "update-index", "--add", "-z", "--stdin", stdin=self._untracked())
        if keep and (self.head != sync.head or self.uncommitted()):
            files = git.text(self.folder, "write-tree")
            commit = git.text(self.folder, "commit-tree", "-p", "HEAD", "-m", "Interrupted", files)
            git.output(self.folder, "branch", "--force", f"interrupted-{commit[:8]}", commit)
            warn(
                f"a command was interrupted in {self.folder}, which is put back as it was before. "
                f"If you have worked there since, that is on the branch interrupted-{commit[:8]}."
            )
        if (private / "rebase-merge").exists():
            shutil.rmtree(private / "rebase-merge")
        place = ["--detach"] if sync.moving == "HEAD" else ["-B", sync.moving]
        git.output(self.folder, "checkout", "--quiet", "--force", *place, sync.head)
        write_all({self.sync_file: sync._replace(moving="").render()})

    def record(self, source: SourceTree, patches: list[Patch]) -> tuple[str, str]:
        """Write the commits, and leave the files alone. Gives the first commit and the last."""
        ref, tree = "refs/enginekiln/recorded", PatchedTree(source)
        tag = str(source).replace(" ", "-")
        for name in (ref, f"refs/tags/{tag}"):  # Only a killed command can have left these.
            (self.folder / f".git/{name}.lock").unlink(missing_ok=True)
        stream = [f"reset {ref}\n".encode(), *_commit(ref, str(source), _release_files(source))]
        for patch in patches:
            files = tree.result_of(patch)
            tree.changes.update(files)
            message = f"{message_of(patch.diff)}\n\nPatch: {patch.name}\n".lstrip()
            stream += _commit(ref, message, _changes(source.engine, files))
        options = ("-c", "core.compression=1", "fast-import", "--quiet", "--force")
        git.output(self.folder, *options, stdin=b"".join(stream))
        commits = git.text(self.folder, "rev-list", ref).split()
        git.output(self.folder, "tag", "--force", tag, commits[-1])
        return commits[-1], commits[0]

    def check_out(self, commit: str) -> None:
        git.output(self.folder, "checkout", "--quiet", "-B", BRANCH, commit)

    def rebase(self, old_root: str, new_root: str) -> None:
        """A conflict leaves the rebase in progress."""
        options = ("--merge", "--empty=drop", "--onto", new_root, old_root)
        result = git.run(self.folder, "-c", "merge.conflictStyle=diff3", "rebase", *options)
        if result.returncode and not (result.returncode == 1 and self.conflict()[1]):
            raise InputError(f"git cannot rebase {self.folder}: {decode(result.stderr).strip()}")

    @property
    def is_rebasing(self) -> bool:
        return any(
            (self.folder / ".git" / name).exists() for name in ("rebase-merge", "rebase-apply")
        )

    @property
    def has_stopped_at_a_commit(self) -> bool:
        """Git notes this last. Going on with a rebase that was killed can skip a commit."""
        names = ("rebase-merge/stopped-sha", "rebase-apply/original-commit")
        return any((self.folder / ".git" / name).exists() for name in names)

    def conflict(self) -> tuple[str, list[str]]:
        """The patch at which a rebase has stopped, and its files that are not resolved."""
        message = decode(git.run(self.folder, "log", "-1", "--format=%B", "REBASE_HEAD").stdout)
        files = _names(
            git.output(self.folder, "diff-files", "--name-only", "--diff-filter=U", "-z")
        )
        return next(iter(_TRAILER.findall(message)), "a patch"), files

    def uncommitted(self) -> list[str]:
        # `git diff` would lock the index, and leave it locked if killed.
        options = ("--porcelain", "-z", "--no-renames", "--untracked-files=no")
        changed = _names(git.output(self.folder, "--no-optional-locks", "status", *options))
        return [entry[3:] for entry in changed] + _names(self._untracked())

    def _untracked(self) -> bytes:
        """Upstream's .gitignore hides folders that its wheel ships, so it is not read."""
        options = ("--others", "--exclude-from=.git/info/exclude", "-z")
        return git.output(self.folder, "ls-files", *options)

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
