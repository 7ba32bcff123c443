"""Finds a project's files in the places that pip is configured to look."""

import functools
import json
import os
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import canonical_name
from enginekiln.fetch.transport import NotFoundError, TransferError, Transport

# Only pip's own parser merges its files, variables and defaults as pip does. A Python without
# pip usually still has the wheel that it seeds virtual environments from.
_ASK_PIP = """
import glob, json, sys, sysconfig
sys.path += glob.glob(sysconfig.get_path("stdlib") + "/ensurepip/_bundled/pip-*.whl")
sys.path += glob.glob("/usr/share/python-wheels/pip-*.whl")
from pip._internal.commands import create_command
print(json.dumps(vars(create_command("download").parse_args([])[0]), default=str))
"""
_ASKING = threading.Lock()


class Link(NamedTuple):
    file: str
    url: str
    sha256: str | None


class PipClient(NamedTuple):
    indexes: list[str]
    find_links: list[str]
    transport: Transport

    def links(self, project: str, failures: list[str]) -> Iterator[Link]:
        """The project's files, local places first. Unreadable places go to `failures`."""
        pages = [f"{index.rstrip('/')}/{canonical_name(project)}/" for index in self.indexes]
        for place in sorted(map(_as_url, self.find_links + pages), key=lambda u: u[:5] != "file:"):
            try:
                yield from self._links_at(place)
            except NotFoundError:
                continue
            except TransferError as error:
                failures.append(str(error))

    def _links_at(self, url: str) -> Iterator[Link]:
        if url.startswith("file:"):
            folder = Path(urllib.request.url2pathname(urllib.parse.urlsplit(url).path))
            if folder.is_dir():
                yield from (Link(f.name, f.as_uri(), None) for f in sorted(folder.iterdir()))
                url = (folder / "index.html").as_uri()
        text, base = self.transport.page(url)
        anchors = _Anchors()
        anchors.feed(text)
        origin = urllib.parse.urlsplit(url)
        for target in anchors.targets:
            parts = urllib.parse.urlsplit(urllib.parse.urljoin(base, target))
            if parts.netloc == origin.netloc.rpartition("@")[2]:
                parts = parts._replace(netloc=origin.netloc)  # The index's login serves its files.
            file = urllib.parse.unquote(parts.path.rpartition("/")[2])
            sha256 = dict(urllib.parse.parse_qsl(parts.fragment)).get("sha256")
            yield Link(file, parts.geturl(), sha256)


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def _as_url(place: str) -> str:
    is_url = "://" in place or place.startswith("file:")
    return place if is_url else Path(place).expanduser().resolve().as_uri()


def pip_client() -> PipClient:
    with _ASKING:  # Parallel downloads ask once.
        return _ask_pip()


@functools.cache
def _ask_pip() -> PipClient:
    result = subprocess.run(
        [sys.executable, "-c", _ASK_PIP], capture_output=True, text=True, check=False
    )
    if "No module named 'pip'" in result.stderr:
        raise InputError(
            f"downloads follow pip's configuration, and {sys.executable} has no pip. "
            "Install it (on Debian and Ubuntu: python3-pip)."
        )
    if result.returncode:
        reason = (result.stderr + result.stdout).strip().rpartition("\n")[2]
        raise InputError(f"pip cannot read its configuration: {reason}\nSee `pip config debug`.")
    options = json.loads(result.stdout.strip().rpartition("\n")[2])
    bundles = (options["cert"], *map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")))
    transport = Transport(
        dict.fromkeys(("http", "https"), options["proxy"]) if options["proxy"] else {},
        ca_bundle=next(filter(None, bundles), None),
        client_certificate=options["client_cert"],
        unverified_hosts=tuple(options["trusted_hosts"]),
        timeout=float(options["timeout"]),
        retries=int(options["retries"]),
    )
    indexes = [] if options["no_index"] else [options["index_url"], *options["extra_index_urls"]]
    return PipClient(indexes, options["find_links"], transport)
