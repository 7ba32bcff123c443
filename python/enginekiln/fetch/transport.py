"""Reads files and index pages from a server or from a file: URL, with pip's or conda's settings."""

# The HTTP libraries are imported on first use, so that a command with no download starts quickly.
# ruff: noqa: PLC0415

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from enginekiln.base.text import decode_saved
from enginekiln.fetch.urls import is_remote

if TYPE_CHECKING:
    from enginekiln.fetch.http_session import Session

_BRIEF_TIMEOUT_SECONDS = 5


class TransferError(Exception):
    """One index or mirror could not deliver a file. Another still may."""


class NotFoundError(TransferError):
    """The index or mirror answered, and does not have the file."""


class Page(NamedTuple):
    text: str
    url: str  # After redirects.
    content_type: str = "text/html"


class Transport(NamedTuple):
    """The network settings of pip or conda, and methods that download with those settings."""

    proxies: Mapping[str, str]  # By scheme. An empty value turns off the proxy variables.
    ca_bundle: str | None = None  # Trusted in addition to the system's certificates.
    client_certificate: str | None = None
    client_key: str | None = None
    unverified_hosts: tuple[str, ...] = ()  # "*" stands for all.
    timeout: float = 60
    retries: int = 5
    logins: tuple[str, ...] = ()  # URLs with `user:password@`, which is sent for all of that host.

    def brief(self) -> "Transport":
        """Return settings that give up quickly, for a caller that can fall back on its cache."""
        return self._replace(retries=0, timeout=min(self.timeout, _BRIEF_TIMEOUT_SECONDS))

    def validator(self, url: str) -> str:
        """Return the file's ETag or date, or "" if neither is sure to change with the file."""
        return self._session().validator(url) if is_remote(url) else ""

    def page(self, url: str) -> Page:
        if is_remote(url):
            return self._session().page(url)
        return Page(decode_saved(_existing_file(url).read_bytes(), url), url)

    def download(self, url: str, path: Path, name: str) -> None:
        """Write the file to `path`. `name` labels its progress bar."""
        if is_remote(url):
            self._session().download(url, path, name)
        else:
            shutil.copyfile(_existing_file(url), path)

    def _session(self) -> "Session":
        from enginekiln.fetch.http_session import Session

        return Session(self)


def local_path(url: str) -> Path:
    return Path(unquote(urlsplit(url).path, errors="surrogateescape"))


def _existing_file(url: str) -> Path:
    if not (path := local_path(url)).is_file():
        raise NotFoundError(f"{url}: not found")
    return path
