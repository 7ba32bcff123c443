"""Opens what the user names to import: a local path, or the URL of a diff, which it downloads."""

import re
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

from enginekiln.base.errors import InputError
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.transport import TransferError
from enginekiln.fetch.urls import host_of
from enginekiln.patches.series import read_patch_bytes

_REQUEST = r"/(?:pulls?|merge_requests)/(?P<number>\d+)"
_COMMIT = r"(?P<commit>[0-9a-f]{7,64})"
# For each kind of page on GitHub, GitLab and Gitea: a pattern for its path, the path of its diff,
# and a title for the patch.
_PAGES = (
    (
        rf"(?P<top>.*?){_REQUEST}/(?:commits|changes)/{_COMMIT}",
        "{top}/commit/{commit}.patch",
        "commit-{commit:.10}",
    ),
    (
        rf"(?P<top>.*{_REQUEST})(?:/files|/commits|/checks|/changes|/diffs)?",
        "{top}.diff",
        "pr-{number}",
    ),
    (rf"(?P<top>.*{_REQUEST}\.(?:diff|patch))", "{top}", "pr-{number}"),
    (rf"(?P<top>.*/commit/{_COMMIT})", "{top}.patch", "commit-{commit:.10}"),
    (rf"(?P<top>.*/commit/{_COMMIT}\.(?:diff|patch))", "{top}", "commit-{commit:.10}"),
    (r"(?P<top>/[^/]+/[^/]+|.*/-)/blob/(?P<file>.+)", "{top}/raw/{file}", ""),
)


class Input(NamedTuple):
    """A diff, script or folder to import."""

    path: Path  # For an address, the downloaded file.
    address: str = ""  # Without its login and query, so that it can be shown and stored.

    def __str__(self) -> str:
        return self.address or str(self.path)


@contextmanager
def open_input(named: str) -> Iterator[Input]:
    """Yield the input that a path or a URL names. A download is removed when the block ends."""
    if not re.match(r"(?i)[a-z][a-z0-9+.-]*://", named):
        if not Path(named).exists():
            raise InputError(f"there is no {named}. Check the path.")
        yield Input(Path(named))
        return
    address, title = _diff_of(_parsed(named))
    shown = SplitResult(address.scheme, host_of(address), address.path, "", "").geturl()
    with tempfile.TemporaryDirectory(prefix="enginekiln-import-") as scratch:
        path = Path(scratch, re.sub(r"[^\w-]+", "-", title)[:100] + ".diff")
        try:
            pip_client().transport.download(address.geturl(), path, path.name)
        except TransferError as error:
            raise InputError(
                f"cannot get {error}\nCheck the address, the network and pip's proxy. A private "
                "repository needs a login, in the address or in ~/.netrc."
            ) from None
        if re.match(rb"(?i)\s*<(!doctype|html|head|\?xml)", read_patch_bytes(path, shown)):
            raise InputError(
                f"{shown} is a web page. Name a pull request, a commit or a diff. If the page asks "
                "you to sign in, save the diff and import that file."
            )
        yield Input(path, shown)


def _parsed(url: str) -> SplitResult:
    """Parse an HTTP address. The error never quotes it, as any part could be a password."""
    try:
        address = urlsplit(quote(url.strip(), string.punctuation))
        _ = address.port
    except ValueError:
        address = urlsplit("")
    is_login_cut = url.count("@") > address.netloc.count("@")
    if address.scheme not in ("http", "https") or not address.hostname or is_login_cut:
        raise InputError(
            "the source is no HTTP or HTTPS address. Correct it, and escape a / in a login as "
            "%2F, and an @ in a path as %40."
        )
    return address


def _diff_of(page: SplitResult) -> tuple[SplitResult, str]:
    """Turn the address of a pull request, commit or file into its diff's, and give it a title."""
    if one := re.search(rf"\bcommit_id={_COMMIT}", page.query):  # GitLab's view of one commit.
        page = page._replace(path=re.sub("/diffs/?$", f"/commits/{one[1]}", page.path))
    stem = PurePosixPath(unquote(page.path)).stem or "change"
    for pattern, path, title in _PAGES:
        if found := re.fullmatch(pattern, page.path.rstrip("/")):
            fields = found.groupdict()
            diff = path.format(**fields)
            # Drop the query of a page, which only sets up its view. A file's may hold a token.
            query = page.query if diff == page.path else ""
            return page._replace(path=diff, query=query), title.format(**fields) or stem
    return page, stem
