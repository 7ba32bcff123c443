"""Lists the files on a package index's page, in the simple repository API's HTML or JSON form.

No library that we tried fits. unearth 0.19 takes a file with a bare `data-yanked` for a current
one, and resolves a relative <base> wrongly. mousebender 2025.1 ignores <base>, and fails on a link
to `#top`. pypi-simple needs pydantic-core, which has another wheel for each Python that a host may
have.
"""

import json
import re
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from enginekiln.base.document import Fields
from enginekiln.fetch.transport import Page, TransferError


class Link(NamedTuple):
    """A file that an index offers."""

    file: str
    url: str
    sha256: str | None = None
    yanked: str | None = None  # Why the file was withdrawn, which may be "". None if it was not.
    requires_python: str | None = None


def link_to(url: str, sha256: str | None = None) -> Link:
    """Describe the file at a URL. Unless `sha256` is given, it is taken from `#sha256=`."""
    address = urlsplit(url)
    # Pages hold raw spaces, and object stores read a raw `+` as a space.
    names = [quote(unquote_to_bytes(name), safe="@") for name in address.path.split("/")]
    digest = (sha256 or parse_qs(address.fragment).get("sha256", [""])[-1]).lower()
    quoted = address._replace(path="/".join(names)).geturl()
    is_valid = re.fullmatch("[0-9a-f]{64}", digest)
    return Link(unquote(names[-1]), quoted, digest if is_valid else None)


def read_links(page: Page) -> list[Link]:
    is_json = page.content_type.lower().startswith("application/vnd.pypi.simple.v1+json")
    try:
        listing = _Listing(page.url)
        if is_json:
            for file in json.loads(page.text).get("files", []):
                listing.add(file)
        else:
            listing.feed(page.text)
    # Python's HTML parser asserts on some declarations.
    except (ValueError, TypeError, AttributeError, AssertionError, RecursionError) as error:
        raise TransferError(f"{page.url}: its list of files is malformed: {error}") from None
    return listing.links


class _Listing(HTMLParser):
    """Collects links from the entries of a JSON page, or from the tags of an HTML page."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url, self._base = url, ""
        self.links: list[Link] = []

    def add(self, file: Fields) -> None:
        if url := file.get("url"):
            address, python = urljoin(self._base or self._url, url), file.get("requires-python")
            link = link_to(address, file.get("hashes", {}).get("sha256"))
            yanked = file.get("yanked") or None  # A reason, or just `true`.
            reason = "" if yanked is True else yanked
            self.links.append(link._replace(yanked=reason, requires_python=python))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if tag == "base" and given.get("href") and not self._base:
            self._base = urljoin(self._url, given["href"])
        elif tag == "a":
            yanked = "data-yanked" in given and (given["data-yanked"] or True)
            python = given.get("data-requires-python")
            self.add({"url": given.get("href"), "yanked": yanked, "requires-python": python})
