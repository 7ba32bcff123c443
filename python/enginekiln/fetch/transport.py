"""HTTP and file transfers, with a client's proxy, certificates and login."""

import base64
import http.client
import netrc
import os
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from enginekiln.base import reporting

T = TypeVar("T")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_PASSING_STATUSES = (408, 425, 429)


class TransferError(Exception):
    pass


class NotFoundError(TransferError):
    pass


def redact(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()


class Transport(NamedTuple):
    proxies: Mapping[str, str]
    ca_bundle: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    unverified_hosts: tuple[str, ...] = ()  # "*" stands for all.
    timeout: float = 60
    retries: int = 5

    def page(self, url: str) -> tuple[str, str]:
        """A page's text, and its address after redirects."""

        def read() -> tuple[str, str]:
            with self._open(url, {"Accept": "text/html"}) as response:
                return response.read().decode(errors="replace"), response.url

        return self._retrying(read, url)

    def download(self, url: str, path: Path, name: str) -> None:
        path.write_bytes(b"")
        self._retrying(lambda: self._resume(url, path, name), url)

    def _resume(self, url: str, path: Path, name: str) -> None:
        have = path.stat().st_size
        with self._open(url, {"Range": f"bytes={have}-"} if have else {}) as response:
            resumed = getattr(response, "status", None) == http.client.PARTIAL_CONTENT
            with path.open("ab" if resumed else "wb") as out:
                total = out.tell() + int(response.headers.get("Content-Length", 0))
                with reporting.display.progress(name, total, "bytes") as advance:
                    advance(out.tell())
                    while chunk := response.read(1 << 20):
                        advance(out.write(chunk))
                if out.tell() < total:
                    raise ConnectionError(f"cut off after {out.tell():,} of {total:,} bytes")

    def _retrying(self, transfer: Callable[[], T], url: str) -> T:
        attempt = 0
        while True:
            try:
                return transfer()
            except (OSError, http.client.HTTPException, ValueError) as error:
                cause = _passing_cause(error, redact(url))
            if attempt >= self.retries:
                raise TransferError(f"{redact(url)}: {cause} (tries: {attempt + 1})")
            reporting.say(f"  {redact(url)}: {cause}; trying again")
            time.sleep(min(0.25 * 2**attempt, 8))
            attempt += 1

    def _open(self, url: str, headers: dict[str, str]) -> Any:  # noqa: ANN401 - as urllib's
        parts = urllib.parse.urlsplit(url)
        request = urllib.request.Request(
            redact(url), headers={"User-Agent": "enginekiln"} | headers
        )
        if login := _login(parts):
            # Unredirected, so that a redirect to another host does not get the password.
            token = base64.b64encode(login.encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        handlers = [
            urllib.request.ProxyHandler({**urllib.request.getproxies(), **self.proxies}),
            urllib.request.HTTPSHandler(context=self._tls(parts)),
        ]
        return urllib.request.build_opener(*handlers).open(request, timeout=self.timeout)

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
        if {"*", parts.hostname, parts.netloc.rpartition("@")[2]} & set(self.unverified_hosts):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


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


def _login(parts: urllib.parse.SplitResult) -> str | None:
    if parts.username:
        return urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
    try:
        entry = netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or "")
    except (OSError, netrc.NetrcParseError):
        return None
    return f"{entry[0]}:{entry[2]}" if entry else None
