"""Reads a page of the simple repository API, in HTML or in JSON."""

import json
import re
import urllib.parse
from html.parser import HTMLParser
from typing import NamedTuple

from enginekiln.fetch.transport import Page, TransferError, redact

_JSON = "application/vnd.pypi.simple.v1+json"
ACCEPTED = f"{_JSON}, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01"


class Link(NamedTuple):
    file: str
    url: str
    sha256: str | None = None
    yanked: str | None = None  # The reason, which may be empty.
    requires_python: str | None = None


def link_to(url: str, sha256: str | None = None) -> Link:
    parts = urllib.parse.urlsplit(url)
    names = [urllib.parse.unquote_to_bytes(name) for name in parts.path.split("/")]
    # Pages hold raw spaces, and object stores read a raw `+` as one.
    path = "/".join(urllib.parse.quote(name, safe="@") for name in names)
    digest = (sha256 or dict(urllib.parse.parse_qsl(parts.fragment)).get("sha256", "")).lower()
    return Link(
        names[-1].decode(errors="replace"),
        parts._replace(path=path).geturl(),
        digest if re.fullmatch(r"[0-9a-f]{64}", digest) else None,
    )


def read_links(page: Page) -> list[Link]:
    try:
        return _from_json(page) if page.content_type == _JSON else _from_html(page)
    # The HTML parser asserts on some declarations.
    except (ValueError, TypeError, AttributeError, AssertionError, RecursionError) as error:
        raise TransferError(
            f"{redact(page.url)}: its list of files is malformed: {error}"
        ) from None


def _from_json(page: Page) -> list[Link]:
    links = []
    for file in json.loads(page.text).get("files", []):
        if url := file.get("url"):
            link = link_to(
                urllib.parse.urljoin(page.url, url), file.get("hashes", {}).get("sha256")
            )
            if reason := file.get("yanked"):
                link = link._replace(yanked=reason if isinstance(reason, str) else "")
            links.append(link._replace(requires_python=file.get("requires-python")))
    return links


def _from_html(page: Page) -> list[Link]:
    tags = _Tags()
    tags.feed(page.text)
    base = urllib.parse.urljoin(page.url, tags.base or "")
    return [
        link_to(urllib.parse.urljoin(base, anchor["href"]))._replace(
            yanked=anchor.get("data-yanked"), requires_python=anchor.get("data-requires-python")
        )
        for anchor in tags.anchors
    ]


class _Tags(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.base: str | None = None
        self.anchors: list[dict[str, str]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        if tag == "base" and self.base is None:
            self.base = given.get("href")
        elif tag == "a" and given.get("href"):
            self.anchors.append(given)
