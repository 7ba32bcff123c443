"""Keeps the logins in URLs out of locks and messages, while this process can still use them."""

from collections.abc import Iterable
from posixpath import commonpath
from urllib.parse import SplitResult, urlsplit

from enginekiln.base.errors import UsageError

_DEFAULT_PORTS = {"http": 80, "https": 443}
# The URLs with a login that the user gave to this command. They are never written to disk.
_urls_with_logins: list[str] = []


def is_remote(url: str) -> bool:
    return not url.startswith("file:")


def host_of(address: SplitResult) -> str:
    """Return the host and the port, without any login."""
    return address.netloc.rpartition("@")[2]


def redact(url: str) -> str:
    """Remove a URL's login and its fragment."""
    address = urlsplit(url)
    return address._replace(netloc=host_of(address), fragment="").geturl()


def shown(url: str) -> str:
    """Return the URL for a message: without its login, and its query, which may hold a token."""
    return redact(url).partition("?")[0]


def split_checked(url: str) -> SplitResult:
    """Split a URL, and refuse a malformed one without showing its password."""
    try:
        address = urlsplit(url)
        _ = address.port
    except ValueError:  # Python's own message may quote the password.
        raise UsageError(
            f"the address that ends in {url.rpartition('@')[2]} is malformed. Correct it, and "
            "escape a login's signs, such as / as %2F."
        ) from None
    return address


def set_login_aside(url: str) -> str:
    """Return the URL without its login, and remember the login for `with_login`."""
    address = split_checked(url)
    if "@" not in address.netloc:
        return url
    _urls_with_logins.append(url)
    # SSH takes no password, and its user name is part of the address.
    user = f"{address.username}@" if address.scheme == "ssh" else ""
    return address._replace(netloc=user + host_of(address)).geturl()


def with_login(url: str, configured: Iterable[str] = ()) -> str:
    """Add the login that the command line, or one of the `configured` URLs, has for this server.

    If several have one, the URL with the most similar path wins, as in pip.
    """
    address = urlsplit(url)
    known = map(urlsplit, (url, *_urls_with_logins, *configured))
    owners = [owner for owner in known if owner.username and _may_share_login(owner, address)]
    owners.sort(key=lambda owner: -len(commonpath([f"/{address.path}", f"/{owner.path}"])))
    if not owners:
        return url
    login = owners[0].netloc.rpartition("@")[0]
    return address._replace(netloc=f"{login}@{host_of(address)}").geturl()


def _may_share_login(owner: SplitResult, other: SplitResult) -> bool:
    """Say whether both name one server, or its move from HTTP to HTTPS on the default ports."""
    old, new = ((url.scheme, url.port or _DEFAULT_PORTS.get(url.scheme)) for url in (owner, other))
    is_upgrade = (old, new) == (("http", 80), ("https", 443))
    return owner.hostname == other.hostname and (old == new or is_upgrade)
