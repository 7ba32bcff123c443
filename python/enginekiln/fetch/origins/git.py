"""The source tree of a commit. Git reaches the server with the user's own settings."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from enginekiln.base import atomic, git
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.reporting import note, say
from enginekiln.base.text import decode
from enginekiln.fetch import access, resolved_refs, snapshot, store
from enginekiln.fetch.origins.origin import Origin, Source, Wanted
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.transport import NotFoundError, TransferError

_WHOLE_COMMIT = "[0-9a-f]{40}"
_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$ENGINEKILN_USER" "$ENGINEKILN_WORD"; }; f'


def _ask(folder: Path, url: str, command: Sequence[str], *names: str) -> str:
    """A login goes by variables, as any user could read it on a command line."""
    login, options = urlsplit(access.with_login(url)), ["-c", "protocol.ext.allow=never"]
    variables = os.environ | {"GIT_DIR": ".git", "LC_ALL": "C"}
    if login.username:
        options += ["-c", "credential.helper="]
        options += ["-c", f"credential.{login.scheme}://{access.host_of(login)}.helper={_HELPER}"]
        variables["ENGINEKILN_USER"] = unquote(login.username)
        variables["ENGINEKILN_WORD"] = unquote(login.password or "")
    words = ["git", *options, *command, "--", url, *names]
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, check=False)
    if done.returncode:
        said = re.findall(r"(?m)^(?:fatal|error): (.*)", decode(done.stderr))
        raise TransferError(f"{url}: {said[0] if said else 'git failed'}")
    return decode(done.stdout)


@contextmanager
def _repository() -> Iterator[Path]:
    with atomic.scratch_beside(cache_folder() / "repository/git") as folder:
        folder.mkdir()
        git.create(folder)
        yield folder


def _fetch(folder: Path, url: str, commit: str) -> str:
    """Gives the commit's whole name. Only the history has that of a shortened one."""
    say(f"Fetching {url}@{commit}")
    complaint = None
    if re.fullmatch(_WHOLE_COMMIT, commit):
        try:
            _ask(folder, url, ["fetch", "--quiet", "--no-tags", "--depth=1"], commit)
            return commit
        except TransferError as error:  # Some servers give only what a branch or a tag names.
            complaint = error
    _ask(folder, url, ["fetch", "--quiet", "--tags"], "+refs/heads/*:refs/remotes/origin/*")
    found = git.run(folder, "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}")
    if found.returncode:
        raise NotFoundError(f"{url} has no commit {commit}") from complaint
    return decode(found.stdout).strip()


def _pack(folder: Path, commit: str, out: Path) -> None:
    """Not `git archive`, which drops and rewrites files as the commit's attributes say."""
    git.output(folder, "checkout", "--quiet", "--detach", commit)
    snapshot.write(out, snapshot.files_in(folder, folder.iterdir()))


class _Cloner:
    def download(self, url: str, path: Path, name: str) -> None:
        repository, _, commit = url.rpartition("@")
        if not re.fullmatch(_WHOLE_COMMIT, commit):
            raise TransferError(f"{commit!r} is not the 40 hex digits of a commit")
        with _repository() as folder:
            _pack(folder, _fetch(folder, repository, commit), path)


def split(location: str) -> tuple[str, str]:
    """The repository, without its login, and the name after `@`."""
    address = urlsplit(access.set_login_aside(location))
    path, _, name = address.path.partition("@")
    if not address.scheme or not name or name.startswith("-"):
        raise UsageError(
            "name a repository's commit, tag or branch like git+https://HOST/PATH@NAME"
        )
    return f"{address.scheme}://{address.netloc}{path}", unquote(name)


def _commit_named(folder: Path, url: str, name: str) -> tuple[str, bool]:
    """Also whether it is a tag's."""
    refs = [
        f"refs/tags/{name}^{{}}",
        f"refs/tags/{name}",
        f"refs/heads/{name}",
        f"{name}^{{}}",
        name,
    ]
    listed = _ask(folder, url, ["ls-remote"], *refs).splitlines()
    known = {ref: commit for commit, ref in map(str.split, listed)}
    if ref := next(filter(known.__contains__, refs), None):
        return known[ref], ref.startswith("refs/tags/")
    if not re.fullmatch("[0-9a-f]{7,39}", name):
        raise NotFoundError(f"{url} has no tag or branch {name}")
    return name, False


def _sighting(url: str, name: str) -> resolved_refs.ResolvedRef:
    seen = resolved_refs.last(f"{url}@{name}")
    at_hand = seen if seen and seen.is_at_hand else None
    if at_hand and at_hand.stamp.startswith(name) and re.fullmatch("[0-9a-f]{7,}", name):
        return at_hand
    with _repository() as folder:
        commit, is_tag = name, False
        try:
            if not re.fullmatch(_WHOLE_COMMIT, name):
                commit, is_tag = _commit_named(folder, url, name)
        except TransferError as error:
            if isinstance(error, NotFoundError) or not at_hand:
                raise
            note(f"the server gave no answer, so its last one is used: {error}")
            return at_hand
        if is_tag and seen and seen.stamp != commit:
            raise InputError(
                f"the tag {name} of {url} has moved since it was first used here, from "
                f"{seen.stamp} to {commit}. Name the commit that you mean."
            )
        if at_hand and at_hand.stamp == commit:
            return at_hand
        commit = _fetch(folder, url, commit)
        return resolved_refs.ResolvedRef(store.add(lambda out: _pack(folder, commit, out)), commit)


def _identify(location: str, _: Wanted) -> Pin:
    url, name = split(location)
    try:
        seen = _sighting(url, name)
    except NotFoundError as error:
        raise InputError(f"{error}. Check the name, and that it was pushed there.") from None
    except TransferError as error:
        raise InputError(f"cannot read {error}\nCheck the address and the login.") from None
    for known_as in (name, seen.stamp):
        resolved_refs.record(f"{url}@{known_as}", seen)
    place = f"{url}@{seen.stamp}"
    file = f"{seen.stamp}.zip"
    return Pin("source", f"g{seen.stamp[:12]}", file, seen.sha256, origin="git", location=place)


ORIGIN = Origin(
    "git",
    "that git can reach that commit",
    lambda pin, _: [Source(_Cloner(), str(pin.location))],
    spec=r"git\+(.+)",
    identify=_identify,
    is_source_tree=True,
)
