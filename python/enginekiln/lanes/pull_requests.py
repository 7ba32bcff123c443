"""Tells which pull request a patch came from, and whether a base has that pull request."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from enginekiln.base.reporting import note
from enginekiln.fetch.history import History, read_history
from enginekiln.fetch.transport import TransferError
from enginekiln.lanes.lane import Release
from enginekiln.lanes.nearest import history_of
from enginekiln.lanes.versions import revision_of
from enginekiln.patches.patching import PatchedTree
from enginekiln.patches.series import Patch

# The address of a pull request's diff on GitHub, Gitea and GitLab.
_ADDRESS = r"(https?://\S+?)(?:/-)?/(pulls?|merge_requests)/(\d+)\.(?:diff|patch)"
# The last line that `import` gives a patch's description.
IMPORTED_FROM = re.compile(r"(?m)^Imported from (\S+) \(sha256 (\w+)\), on .*\S")


class PullRequest(NamedTuple):
    repository: str
    kind: str  # The word before its number in its address.
    number: str

    @classmethod
    def at(cls, address: str) -> "PullRequest | None":
        """Return the pull request whose diff has this address, if it is one's."""
        found = re.fullmatch(_ADDRESS, address)
        return found and cls(*found.groups())

    @property
    def head(self) -> str:
        """The ref of its last commit."""
        folder = "merge-requests" if self.kind == "merge_requests" else "pull"
        return f"refs/{folder}/{self.number}/head"

    def __str__(self) -> str:
        return f"pull request {self.number} of {self.repository}"


class Provenance(NamedTuple):
    """The revision of a pull request that a patch was made from."""

    request: PullRequest
    address: str  # Of its diff.
    digest: str  # The start of that diff's sha256.


class Revision(NamedTuple):
    """A later revision of the pull request that a patch was made from."""

    paths: Collection[str]
    # Returns the patch that takes the old one's place in a tree, or None if it changes nothing.
    patch_for: Callable[[PatchedTree], Patch | None]


# Downloads a patch's pull request, and returns None if that has not changed.
Refresh = Callable[[Patch, Provenance], Revision | None]


def provenance_of(patch: Patch) -> Provenance | None:
    """Read from a patch's description which pull request it was imported from."""
    found = IMPORTED_FROM.search(patch.diff.header)
    request = found and PullRequest.at(found[1])
    return Provenance(request, found[1], found[2]) if found and request else None


def merged_into(release: Release, requests: Collection[PullRequest]) -> set[PullRequest]:
    """Return the pull requests that a base's history shows to be merged, and not reverted."""
    merged = set[PullRequest]()
    for url in sorted({request.repository for request in requests}):
        own = sorted(request for request in requests if request.repository == url)
        try:
            history = read_history(url, *(request.head for request in own))
            # A fork's own merges may have the same numbers, and so do not count.
            commits = _commits_of(release, history) & history.commits.keys()
        except TransferError as error:
            note(f"git cannot tell which pull requests {release} has, so their diffs do: {error}")
            continue
        merged |= {request for request in own if _is_merged(request, history, commits)}
    return merged


def _commits_of(release: Release, upstream: History) -> set[str]:
    if release.folders:  # The repository's tags are another package's.
        return upstream.ancestors(release.sdist and upstream.find(Path(release.sdist.file).stem))
    if not release.source:
        return upstream.ancestors(upstream.find(revision_of(Version(release.version))))
    history, commit = history_of(release.source)
    return history.combined_with(upstream).ancestors(commit)


def _is_merged(request: PullRequest, history: History, commits: set[str]) -> bool:
    """Look for the message that a forge gives a pull request's squashed commit, or its merge."""
    if not (head := history.refs.get(request.head)):
        return False
    number = request.number
    # What precedes the request cannot be its merge, though it may have its number from upstream.
    messages = {c: history.commits[c].message for c in commits - history.ancestors(head)}
    merge = re.compile(
        rf"\A.*\(#{number}\)( from .*)?$|\AMerge pull request #{number} "
        rf"|^See merge request \S*!{number}$",
        re.M,
    )
    if not (merges := [commit for commit, message in messages.items() if merge.search(message)]):
        return False
    revert = re.compile(rf"(?i)\A.*revert.*[#!]{number}\b|reverts commit ({'|'.join(merges)})")
    return not any(revert.search(text) for c, text in messages.items() if c not in merges)
