"""HTTP and file transfers, with a client's proxy, certificates and login."""

import email.utils
import http.client
import os
import re
import ssl
import string
import time
import urllib.error
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from enginekiln.base import reporting
from enginekiln.fetch import access

T = TypeVar("T")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_PASSING_STATUSES = (408, 416, 425, 429)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 30
_LONGEST_PAUSE = 120
_BRIEF_SECONDS = 5


class TransferError(Exception):
    pass


class NotFoundError(TransferError):
    pass


def redact(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return parts._replace(netloc=access.host_of(parts), fragment="").geturl()


class Page(NamedTuple):
    text: str
    url: str  # After redirects.
    content_type: str


class Transport(NamedTuple):
    proxies: Mapping[str, str]  # By scheme. An empty one means none, whatever the variables say.
    ca_bundle: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    unverified_hosts: tuple[str, ...] = ()  # "*" stands for all.
    timeout: float = 60
    retries: int = 5
    logins: tuple[str, ...] = ()  # Addresses whose login serves their whole server.

    def brief(self) -> "Transport":
        """For a question whose last answer is at hand, which is worth no long wait."""
        return self._replace(retries=0, timeout=min(self.timeout, _BRIEF_SECONDS))

    def stamp(self, url: str) -> str:
        """A text that changes with the file. Empty if the server has none that must."""

        def ask() -> str:
            with self._open(url, {"Range": "bytes=0-0"}) as response:
                headers = response.headers
            tag, modified = headers.get("ETag", "W/"), headers.get("Last-Modified", "")
            # A file can change twice within the second that its time names.
            is_settled = modified != headers.get("Date", modified)
            return str(tag if not tag.startswith("W/") else modified if is_settled else "")

        return self._retrying(ask, url)

    def page(self, url: str, accepted: str) -> Page:
        headers = {"Accept": accepted, "Accept-Encoding": "gzip", "Cache-Control": "max-age=0"}

        def read() -> Page:
            with self._open(url, headers) as response:
                data = response.read()
            if response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
                data = zlib.decompress(data, zlib.MAX_WBITS | 32)  # Either header.
            try:
                text = data.decode(response.headers.get_content_charset("utf-8"), "replace")
            except LookupError:
                text = data.decode(errors="replace")
            return Page(text, response.url, response.headers.get_content_type())

        return self._retrying(read, url)

    def download(self, url: str, path: Path, name: str) -> None:
        """The bytes as they come: some servers call a .tar.gz file's own gzip an encoding."""
        path.write_bytes(b"")
        condition: dict[str, str] = {}
        self._retrying(lambda: self._resume(url, path, name, condition), url)

    def _resume(self, url: str, path: Path, name: str, condition: dict[str, str]) -> None:
        """`condition` asks for the rest of the same file, or else for the whole new one."""
        have = path.stat().st_size
        try:
            response = self._open(url, {"Range": f"bytes={have}-", **condition} if have else {})
        except urllib.error.HTTPError as error:
            if error.code == http.client.REQUESTED_RANGE_NOT_SATISFIABLE:
                path.write_bytes(b"")
            raise
        with response, path.open("r+b") as out:
            start = 0
            if getattr(response, "status", None) == http.client.PARTIAL_CONTENT:
                told = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""), re.I)
                start = int(told[1]) if told else have
            if start > have:
                out.truncate(0)
                raise ConnectionError(f"asked for byte {have:,} onwards, and got {start:,}")
            out.truncate(out.seek(start))
            tag = response.headers.get("ETag", "W/")
            if version := response.headers.get("Last-Modified") if tag.startswith("W/") else tag:
                condition["If-Range"] = version
            total = start + int(response.headers.get("Content-Length", 0))
            with reporting.progress(name, total, "bytes") as advance:
                advance(start)
                while chunk := response.read(1 << 20):
                    advance(out.write(chunk))
            if out.tell() < total:
                raise ConnectionError(f"cut off after {out.tell():,} of {total:,} bytes")

    def _retrying(self, transfer: Callable[[], T], url: str) -> T:
        attempt, shown = 0, redact(url).partition("?")[0]  # A query may hold a token.
        while True:
            try:
                return transfer()
            except (OSError, http.client.HTTPException, ValueError, zlib.error) as error:
                cause = _passing_cause(error, shown)
                pause = max(min(0.25 * 2**attempt, 8), _asked_pause(error))
            if attempt >= self.retries:
                raise TransferError(f"{shown}: {cause} (tries: {attempt + 1})")
            reporting.say(f"  {shown}: {cause}; trying again")
            time.sleep(pause)
            attempt += 1

    def _open(self, url: str, headers: dict[str, str]) -> Any:  # noqa: ANN401 - as urllib's
        """urllib's redirects would carry one host's login and trust to the next, or lose them."""
        address, earlier = urllib.parse.urlsplit(url), list[urllib.parse.SplitResult]()
        cookies = urllib.request.HTTPCookieProcessor()
        while len(earlier) <= _MOST_REDIRECTS:
            request = self._request(address, earlier, headers)
            context = self._tls(address) if address.scheme == "https" else None
            opener = urllib.request.build_opener(
                *(_NoRedirects, cookies, urllib.request.ProxyHandler({})),
                *([urllib.request.HTTPSHandler(context=context)] if context else []),
            )
            try:
                return opener.open(request, timeout=self.timeout)
            except urllib.error.HTTPError as error:
                error.close()
                if error.code not in _REDIRECTS or "Location" not in error.headers:
                    raise
                # http.client reads a header's bytes as Latin-1.
                target = urllib.parse.quote(
                    error.headers["Location"], string.punctuation, "latin-1"
                )
            earlier.append(address)
            address = urllib.parse.urlsplit(urllib.parse.urljoin(request.full_url, target))
            if address.scheme not in ("http", "https"):
                raise ValueError(f"it redirects to a {address.scheme}: address")
        raise ValueError(f"it redirects more than {_MOST_REDIRECTS} times")

    def _request(
        self,
        address: urllib.parse.SplitResult,
        earlier: list[urllib.parse.SplitResult],
        headers: dict[str, str],
    ) -> urllib.request.Request:
        request = urllib.request.Request(
            redact(address.geturl()), headers={"User-Agent": "enginekiln"} | headers
        )
        if address.scheme not in ("http", "https"):
            return request
        if login := access.login_for(address, earlier, self.logins):
            request.add_header("Authorization", login)
        if proxy := access.proxy_for(address, self.proxies):
            if proxy.scheme not in ("http", "https"):
                raise ValueError(f"its proxy speaks {proxy.scheme}; name an HTTP proxy")
            request.add_header("Host", access.host_of(address))
            request.set_proxy(access.host_of(proxy), proxy.scheme)
            if proxy.username:
                request.add_header("Proxy-Authorization", access.basic_login(proxy))
        return request

    def _tls(self, parts: urllib.parse.SplitResult) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if not ssl.get_default_verify_paths().cafile:
            # The pinned Python does not know where this system keeps its certificates.
            for bundle in filter(os.path.isfile, _SYSTEM_BUNDLES):
                context.load_verify_locations(bundle)
        try:
            if self.ca_bundle and Path(self.ca_bundle).is_dir():
                context.load_verify_locations(capath=self.ca_bundle)
            elif self.ca_bundle:
                context.load_verify_locations(self.ca_bundle)
            if self.client_certificate:
                context.load_cert_chain(self.client_certificate, self.client_key)
        except OSError as error:
            files = " and ".join(filter(None, (self.ca_bundle, self.client_certificate)))
            raise TransferError(f"cannot load the certificates {files}: {error}") from None
        names = {"*", parts.hostname, f"[{parts.hostname}]", access.host_of(parts).lower()}
        if names.intersection(map(str.lower, self.unverified_hosts)):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _asked_pause(error: Exception) -> float:
    """Retry-After holds seconds or a date."""
    asked = (
        error.headers.get("Retry-After", "") if isinstance(error, urllib.error.HTTPError) else ""
    )
    if date := email.utils.parsedate_tz(asked):
        return min(email.utils.mktime_tz(date) - time.time(), _LONGEST_PAUSE)
    return min(int(asked), _LONGEST_PAUSE) if asked.strip().isdecimal() else 0


def _passing_cause(error: Exception, url: str) -> str:
    """Why a transfer failed. Raises if another try cannot help."""
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(error, urllib.error.HTTPError):
        if error.code in (http.client.NOT_FOUND, http.client.GONE):
            raise NotFoundError(f"{url}: not found")
        if error.code < http.client.INTERNAL_SERVER_ERROR and error.code not in _PASSING_STATUSES:
            raise TransferError(f"{url}: {error}")
        return str(error)
    if isinstance(reason, ssl.SSLCertVerificationError):
        raise TransferError(
            f"{url}: {reason.verify_message}; name your CA in pip's `cert` or conda's `ssl_verify`"
        )
    if url.startswith("file:") and isinstance(reason, FileNotFoundError):
        raise NotFoundError(f"{url}: not found")
    if url.startswith("file:") or isinstance(reason, ValueError | str):
        raise TransferError(f"{url}: {reason}")
    return str(reason)
