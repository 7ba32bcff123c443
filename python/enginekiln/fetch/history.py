"""Reads the commits of a git repository without their files, which takes seconds for an engine."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from enginekiln.base import git
from enginekiln.base.reporting import say
from enginekiln.fetch import urls
from enginekiln.fetch.git_remote import run_remote, scratch_repository
from enginekiln.fetch.transport import TransferError

# The ref under which a history has the repository's default branch.
DEFAULT_BRANCH = "refs/default"
_ANY_DEPTH = 2**31 - 1  # To git, this means no limit.


class Commit(NamedTuple):
    parents: list[str]
    message: str


class History(NamedTuple):
    """Commits by their hash, and the commit of each ref by its full name."""

    commits: dict[str, Commit]
    refs: dict[str, str]

    def find(self, name: str) -> str | None:
        """Return the one commit whose hash starts with `name`, or else that of the tag `name`."""
        if not re.fullmatch("[0-9a-f]{7,}", name):
            return self.refs.get(f"refs/tags/{name}")
        found = [commit for commit in self.commits if commit.startswith(name)]
        return found[0] if len(found) == 1 else None

    def ancestors(self, commit: str | None) -> set[str]:
        """Return a commit and all that lead to it, or nothing if the history lacks it."""
        found, waiting = set[str](), [commit] if commit else []
        while waiting:
            if (each := waiting.pop()) not in found and each in self.commits:
                found.add(each)
                waiting += self.commits[each].parents
        return found

    def combined_with(self, other: "History") -> "History":
        """Combine two repositories' histories. Where both have a ref, the `other`'s counts."""
        # At the edge of a shallow clone, a commit seems to have no parents.
        whole = {name: commit for name, commit in self.commits.items() if commit.parents}
        return History(self.commits | other.commits | whole, self.refs | other.refs)


@functools.cache
def read_history(url: str, *more: str) -> History:
    """Fetch a repository's branches and tags. `more` are other commits or refs, if it has them."""
    say(f"Fetching the history of {url}")
    # With a filter, git keeps starting itself against a server that has only static files. Such a
    # server refuses any depth before that, and is then asked for everything.
    options = ["--filter=tree:0", f"--depth={_ANY_DEPTH}"]
    if not urls.is_remote(url):  # By default, a local repository would send all of its files.
        options.append("--upload-pack=git -c uploadpack.allowFilter=true upload-pack")
    try:
        return _read(url, options, more)
    except TransferError as error:
        if "dumb http" not in str(error):
            raise
    return _read(url, [], more)


def first_commit_with(url: str, paths: Sequence[str], blob: str) -> str | None:
    """Find the commit of the default branch at which one of some files first had this content.

    `blob` is git's hash of the content, so the folders' listings are enough and no file is fetched.
    """
    say(f"Fetching the history of {url}")
    with scratch_repository() as folder:
        fetch = ["fetch", "--quiet", "--no-tags", "--filter=blob:none", f"--depth={_ANY_DEPTH}"]
        run_remote(folder, url, fetch, f"+HEAD:{DEFAULT_BRANCH}")
        # Any option that looks at contents, even --find-object, would fetch them.
        options = ["--first-parent", "-m", "--reverse", "--raw", "--no-abbrev", "--no-renames"]
        log = git.text(folder, "log", *options, "--format=@%H", DEFAULT_BRANCH, "--", *paths)
    return next((entry.split()[0] for entry in log.split("@") if blob in entry), None)


def _read(url: str, options: Sequence[str], more: Sequence[str]) -> History:
    fetch = ["fetch", "--quiet", *options]
    with scratch_repository() as folder:
        run_remote(folder, url, [*fetch, "--tags"], "+refs/heads/*:refs/remotes/all/*")
        for name in ("HEAD", *more):
            own = DEFAULT_BRANCH if name == "HEAD" else f"refs/{name.removeprefix('refs/')}"
            with suppress(TransferError):
                run_remote(folder, url, [*fetch, "--no-tags"], f"+{name}:{own}")
        log = git.text(folder, "log", "--all", "-z", "--no-use-mailmap", "--format=%H %P%n%B")
        refs = git.text(folder, "for-each-ref", "--format=%(refname) %(objectname) %(*objectname)")
    commits = {}
    for entry in filter(None, log.split("\0")):
        hashes, _, message = entry.partition("\n")
        commit, *parents = hashes.split()
        commits[commit] = Commit(parents, message)
    return History(commits, {row[0]: row[-1] for row in map(str.split, refs.splitlines())})
