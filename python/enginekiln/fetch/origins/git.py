"""Fetches a commit from a git repository, and packs its source tree as a zip that can be pinned.

git reaches the server with the user's own settings, such as their SSH keys.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from enginekiln.base import atomic, git, processes
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.reporting import say
from enginekiln.base.text import decode
from enginekiln.fetch import resolved_refs, source_tree, store, urls
from enginekiln.fetch.origins.origin import Download, Origin, PackageQuery
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.transport import NotFoundError, TransferError

_FULL_HASH = "[0-9a-f]{40}"
# A git credential helper that answers with two environment variables.
_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$KILN_USER" "$KILN_PASSWORD"; }; f'


def _run_remote(folder: Path, url: str, command: Sequence[str], *names: str) -> str:
    """Run a git command that contacts `url`, and return its output.

    The login travels in environment variables, because any user can read a command line.
    """
    login, options = urlsplit(urls.with_login(url)), ["-c", "protocol.ext.allow=never"]
    variables = os.environ | {"GIT_DIR": ".git", "LC_ALL": "C"}
    if login.username:
        options += ["-c", "credential.helper="]
        options += ["-c", f"credential.{login.scheme}://{urls.host_of(login)}.helper={_HELPER}"]
        variables["KILN_USER"] = unquote(login.username)
        variables["KILN_PASSWORD"] = unquote(login.password or "")
    arguments = ["git", *options, *command, "--", url, *names]
    result = processes.run(arguments, cwd=folder, env=variables)
    if result.returncode:
        messages = re.findall(r"(?m)^(?:fatal|error): (.*)", decode(result.stderr))
        raise TransferError(f"{url}: {messages[0] if messages else 'git failed'}")
    return decode(result.stdout)


@contextmanager
def _scratch_repository() -> Iterator[Path]:
    with atomic.scratch_beside(cache_folder() / "repository/git") as folder:
        folder.mkdir()
        git.create(folder)
        yield folder


def _fetch(folder: Path, url: str, commit: str) -> str:
    """Fetch a commit and return its full hash. An abbreviated hash needs the whole history."""
    say(f"Fetching {url}@{commit}")
    complaint = None
    if re.fullmatch(_FULL_HASH, commit):
        try:
            _run_remote(folder, url, ["fetch", "--quiet", "--no-tags", "--depth=1"], commit)
            return commit
        except TransferError as error:  # Some servers refuse to send a commit by its hash.
            complaint = error
    _run_remote(folder, url, ["fetch", "--quiet", "--tags"], "+refs/heads/*:refs/remotes/origin/*")
    found = git.run(folder, "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}")
    if found.returncode:
        raise NotFoundError(f"{url} has no commit {commit}") from complaint
    return decode(found.stdout).strip()


def _checked_out(folder: Path, commit: str) -> Path:
    """Check a commit out. `git archive` would drop or rewrite files, as .gitattributes says."""
    git.output(folder, "checkout", "--quiet", "--detach", commit)
    return folder


def _downloads(pin: Pin, _: list[str]) -> list[Download]:
    def download(pack: Callable[[Path, Path], None], out: Path) -> None:
        repository, _, commit = str(pin.location).rpartition("@")
        if not re.fullmatch(_FULL_HASH, commit):
            raise TransferError(f"{commit!r} is not the 40 hex digits of a commit")
        with _scratch_repository() as folder:
            pack(_checked_out(folder, _fetch(folder, repository, commit)), out)

    return [Download(str(pin.location), partial(download, pack)) for pack in source_tree.FORMS]


def split(location: str) -> tuple[str, str]:
    """Split `URL@NAME` into the repository's URL, without its login, and the ref's name."""
    address = urlsplit(urls.set_login_aside(location))
    path, _, name = address.path.partition("@")
    if not address.scheme or not name or name.startswith("-"):
        raise UsageError(
            "name a repository's commit, tag or branch like git+https://HOST/PATH@NAME"
        )
    return f"{address.scheme}://{address.netloc}{path}", unquote(name)


def _look_up(folder: Path, url: str, name: str) -> tuple[str, bool]:
    """Resolve a ref to its commit, and say whether the ref is a tag."""
    tag, peeled = f"refs/tags/{name}", "^{}"  # With this suffix, an annotated tag gives its commit.
    refs = [tag + peeled, tag, f"refs/heads/{name}", name + peeled, name]
    listed = _run_remote(folder, url, ["ls-remote"], *refs).splitlines()
    known = {ref: commit for commit, ref in map(str.split, listed)}
    if ref := next(filter(known.__contains__, refs), None):
        return known[ref], ref.startswith("refs/tags/")
    if not re.fullmatch("[0-9a-f]{7,39}", name):
        raise NotFoundError(f"{url} has no tag or branch {name}")
    return name, False


def _resolve(url: str, name: str) -> resolved_refs.ResolvedRef:
    """Store the tree that a ref names now. Refuse a tag that has moved since its first use."""
    resolved = resolved_refs.last(f"git+{url}@{name}")
    stored = resolved if resolved and store.has(resolved.sha256) else None
    if stored and stored.revision.startswith(name) and re.fullmatch("[0-9a-f]{7,}", name):
        return stored
    with _scratch_repository() as folder:
        commit, is_tag = name, False
        if not re.fullmatch(_FULL_HASH, name):
            commit, is_tag = _look_up(folder, url, name)
        if is_tag and resolved and resolved.revision != commit:
            raise InputError(
                f"the tag {name} of {url} has moved since it was first used here, from "
                f"{resolved.revision} to {commit}. Name the commit that you mean."
            )
        if stored and stored.revision == commit:
            return stored
        commit = _fetch(folder, url, commit)
        packed = store.add(partial(source_tree.pack, _checked_out(folder, commit)))
        return resolved_refs.ResolvedRef(packed, commit)


def _identify(location: str, _: PackageQuery) -> Pin:
    url, name = split(location)
    try:
        resolved = _resolve(url, name)
    except NotFoundError as error:
        raise InputError(f"{error}. Check the name, and that it was pushed there.") from None
    except TransferError as error:
        raise InputError(
            f"cannot read {error}\nCheck the address and the login. To build offline, pin a lane."
        ) from None
    for known_as in (name, resolved.revision):
        resolved_refs.record(f"git+{url}@{known_as}", resolved)
    commit = resolved.revision
    pin = Pin("source", f"g{commit[:12]}", f"{commit}.zip", resolved.sha256)
    return pin._replace(origin=ORIGIN.name, location=f"{url}@{commit}")


ORIGIN = Origin(
    "git",
    "that git can reach that commit",
    _downloads,
    spec=r"git\+(.+)",
    identify=_identify,
    is_source_tree=True,
)
