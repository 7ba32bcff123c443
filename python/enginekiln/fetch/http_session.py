"""Makes HTTP requests with the `requests` library, and resumes downloads that break off.

requests and urllib3 handle redirects, cookies, .netrc, the proxy variables and retries. The classes
here choose the proxy, the login and the trust again after each redirect, because requests would
carry one server's choices over to the next.
"""

import re
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import requests
import truststore
import urllib3
from requests import PreparedRequest, Response
from requests.auth import HTTPBasicAuth
from requests.utils import get_environ_proxies, get_netrc_auth

from enginekiln.base import reporting
from enginekiln.base.disk_space import is_full_disk
from enginekiln.fetch.transport import NotFoundError, Page, TransferError, Transport
from enginekiln.fetch.urls import host_of, redact, shown, with_login

T = TypeVar("T")
_INDEX_FORMATS = (
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html; q=0.1, "
    "text/html; q=0.01"
)
_TRANSIENT_STATUSES = (408, 425, 429, *range(500, 600))
_BROKEN_BODY = (
    ConnectionError,
    urllib3.exceptions.HTTPError,
    requests.exceptions.ChunkedEncodingError,
)


# The user has asked for each unverified host, so pip does not warn either.
urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)


class _Retry(urllib3.Retry):
    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        reporting.say("  A request failed; trying again")
        try:
            super().sleep(response)
        except urllib3.exceptions.InvalidHeader:  # A malformed Retry-After.
            super().sleep()


class _Adapter(requests.adapters.HTTPAdapter):
    """Sends one request, with the proxy and the certificates that its own host needs."""

    def __init__(self, settings: Transport) -> None:
        self._settings = settings
        retry = _Retry(
            settings.retries,
            other=0,  # A bad certificate will not get better.
            status_forcelist=_TRANSIENT_STATUSES,
            raise_on_status=False,
            backoff_factor=0.25,
            backoff_max=8,
            retry_after_max=120,
        )
        super().__init__(max_retries=retry)

    def send(self, request: PreparedRequest, *_: object, **__: object) -> Response:
        settings, address = self._settings, urlsplit(str(request.url))
        names = {"*", address.hostname, f"[{address.hostname}]", host_of(address)}
        is_verified = names.isdisjoint(map(str.lower, settings.unverified_hosts))
        verify = is_verified and (settings.ca_bundle or True)
        cert, key = settings.client_certificate, settings.client_key
        proxies = get_environ_proxies(str(request.url)) | dict(settings.proxies)
        if proxies.get("all", "").startswith("socks"):  # Desktops set this for other programs.
            del proxies["all"]
        identity = (cert, key) if cert and key else cert
        return super().send(request, True, settings.timeout, verify, identity, proxies)

    def build_connection_pool_key_attributes(
        self,
        request: PreparedRequest,
        verify: bool | str,
        cert: str | tuple[str, str] | None = None,
    ) -> tuple[Any, Any]:
        """Trust the system's certificates too, as pip does."""
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        system = {"ssl_context": truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)} if verify else {}
        return host, {**pool, **system}


class Session(requests.Session):
    """Performs one transfer, and reports any failure as a `TransferError`."""

    def __init__(self, settings: Transport) -> None:
        super().__init__()
        self._settings = settings
        self.trust_env = False  # `_Adapter` and `_login` read the environment for each host.
        self.headers["User-Agent"] = "enginekiln"
        for scheme in ("http://", "https://"):
            self.mount(scheme, _Adapter(settings))

    def validator(self, url: str) -> str:
        headers = self._transfer(url, lambda: self._get(url, {"Range": "bytes=0-0"})).headers
        # A file can change again within the second that its date names.
        is_fresh = headers.get("Last-Modified") == headers.get("Date", headers.get("Last-Modified"))
        return _strong_etag(headers) or ("" if is_fresh else headers.get("Last-Modified", ""))

    def page(self, url: str) -> Page:
        def read() -> Page:
            response = self._get(url, {"Accept": _INDEX_FORMATS, "Cache-Control": "max-age=0"})
            content_type = response.headers.get("Content-Type", "")
            if "charset" not in content_type:  # requests would assume Latin-1, and pip UTF-8.
                response.encoding = "utf-8"
            return Page(response.text, redact(response.url), content_type)

        return self._transfer(url, read)

    def download(self, url: str, path: Path, name: str) -> None:
        path.write_bytes(b"")
        # Some servers label a .tar.gz file's own gzip as an encoding, so nothing is decoded.
        self.headers["Accept-Encoding"] = "identity"
        self._transfer(url, lambda: self._download_rest(url, path, name))

    def _download_rest(self, url: str, path: Path, name: str) -> None:
        """Complete the file at `path`. Neither requests nor urllib3 resumes a download."""
        have = path.stat().st_size
        response = self._get(url, {"Range": f"bytes={have}-"} if have else {})
        with response, path.open("r+b") as out:
            stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""), re.I)
            is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
            start = (int(stated[1]) if stated else have) if is_partial else 0
            if start > have or not response.ok:
                out.truncate(0)
                raise ConnectionError(f"the server cannot resume at byte {have:,}")
            out.truncate(out.seek(start))
            # If the file changes before the next try, this makes the server send all of it.
            if version := _strong_etag(response.headers) or response.headers.get("Last-Modified"):
                self.headers["If-Range"] = version
            total = start + (response.raw.length_remaining or 0)
            with reporting.progress(name, total, "bytes") as advance:
                advance(start)
                for chunk in response.raw.stream(1 << 20, decode_content=False):
                    advance(out.write(chunk))

    def _get(self, url: str, headers: dict[str, str]) -> Response:
        response = self.get(redact(url), headers=headers, auth=self._login(url), stream=True)
        if response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            raise NotFoundError(f"{shown(url)}: not found")
        is_bad_range = response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if not response.ok and not (is_bad_range and "Range" in headers):
            raise TransferError(f"{shown(url)}: HTTP {response.status_code} {response.reason}")
        return response

    def _login(self, url: str) -> HTTPBasicAuth | None:
        """Choose as pip does: a URL's password, then .netrc, then a URL's bare user name."""
        known = urlsplit(with_login(url, self._settings.logins))
        stored = get_netrc_auth(url) if known.password is None else None
        user, password = stored or (unquote(known.username or ""), unquote(known.password or ""))
        return HTTPBasicAuth(user.encode(), password.encode()) if user or password else None

    def rebuild_auth(self, prepared_request: PreparedRequest, response: Response) -> None:
        """Choose the login after a redirect. A move from HTTPS to HTTP gets none from .netrc."""
        old, new = response.url, str(prepared_request.url)
        is_downgrade = old.startswith("https:") and new.startswith("http:")
        if self.should_strip_auth(old, new):
            prepared_request.headers.pop("Authorization", None)
            if not is_downgrade:
                prepared_request.prepare_auth(self._login(new))

    def _transfer(self, url: str, attempt: Callable[[], T]) -> T:
        """Run `attempt`, again if its body breaks off. urllib3 retries only up to the headers."""
        try:
            for _ in range(self._settings.retries):
                with suppress(*_BROKEN_BODY):
                    return attempt()
            return attempt()
        except (*_BROKEN_BODY, OSError, ValueError) as error:
            if is_full_disk(error):
                raise
            raise TransferError(f"{shown(url)}: {_cause(error)}") from None
        finally:
            self.close()


def _strong_etag(headers: Mapping[str, str]) -> str:
    tag = headers.get("ETag", "")
    return "" if tag.startswith("W/") else tag


def _cause(error: BaseException) -> str:
    """Describe the innermost error, because the outer ones quote the whole URL."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{error.verify_message}; name your CA in pip's `cert` or conda's `ssl_verify`"
    return str(error)
