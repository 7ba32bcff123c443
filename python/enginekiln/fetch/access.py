"""The login and the proxy for one address, by pip's rules."""

import base64
import ipaddress
import netrc
import os
import posixpath
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit

from enginekiln.base.errors import UsageError

_PORTS = {"http": 80, "https": 443}
# The addresses that this command was given with a login, which only they keep.
given: list[str] = []


def host_of(address: SplitResult) -> str:
    """With its port, and without its login."""
    return address.netloc.rpartition("@")[2]


def set_login_aside(url: str) -> str:
    """The address as it may be stored or shown. This process still uses its login."""
    try:
        address = urlsplit(url)
        _ = address.port
    except ValueError:
        # Not Python's own words, which may quote a password.
        raise UsageError(
            f"the address that ends in {url.rpartition('@')[2]} is malformed. Correct it, and "
            "escape a login's signs, such as / as %2F."
        ) from None
    if "@" not in address.netloc:
        return url
    given.append(url)
    # SSH takes no password, and its user's name is part of the address.
    user = f"{address.username}@" if address.scheme == "ssh" else ""
    return address._replace(netloc=user + host_of(address)).geturl()


def with_login(url: str) -> str:
    """For another program, which cannot ask this one."""
    address = urlsplit(url)
    owners = (owner for owner in map(urlsplit, given) if _shares_login(owner, address))
    return address._replace(netloc=next(owners, address).netloc).geturl()


def basic_login(address: SplitResult) -> str:
    return _header(unquote(address.username or ""), unquote(address.password or ""))


def _header(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _shares_login(owner: SplitResult, other: SplitResult) -> bool:
    """The same server, or its move from HTTP to HTTPS on the usual ports."""
    first, second = ((url.scheme, url.port or _PORTS.get(url.scheme)) for url in (owner, other))
    secured = (first, second) == (("http", 80), ("https", 443))
    return owner.hostname == other.hostname and (first == second or secured)


def login_for(address: SplitResult, earlier: list[SplitResult], known: Iterable[str]) -> str | None:
    """`earlier` addresses redirected to this one, and `known` ones are those of the settings."""

    def shared_path(other: SplitResult) -> int:
        return len(posixpath.commonpath([f"/{address.path}", f"/{other.path}"]))

    nearest = sorted(map(urlsplit, (*given, *known)), key=shared_path, reverse=True)
    owners = [u for u in (address, *earlier, *nearest) if u.username and _shares_login(u, address)]
    if owners and owners[0].password is not None:
        return basic_login(owners[0])
    downgraded = address.scheme == "http" and any(url.scheme == "https" for url in earlier)
    if not downgraded and (stored := _from_netrc(address.hostname or "")):
        return stored
    return basic_login(owners[0]) if owners else None


def _from_netrc(host: str) -> str | None:
    named = os.environ.get("NETRC")
    paths = map(os.path.expanduser, ["~/.netrc", "~/_netrc"] if named is None else [named])
    # Given no path, Python would refuse a file that others can read, which pip takes.
    path = next(filter(os.path.exists, paths), None)
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        if path and (entry := netrc.netrc(path).authenticators(host)) and any(entry):
            return _header(entry[0] or entry[1] or "", entry[2] or "")
    return None


def proxy_for(address: SplitResult, configured: Mapping[str, str]) -> SplitResult | None:
    """A client's own setting holds for every host. `no_proxy` limits only the variables."""
    proxy = configured.get(address.scheme)
    if proxy is None and not _is_exempt(address):
        variables = urllib.request.getproxies()
        general = variables.get("all", "")
        proxy = variables.get(address.scheme, "" if general.startswith("socks") else general)
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None


def _is_exempt(address: SplitResult) -> bool:
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(), strict=False)
            if ipaddress.ip_address(address.hostname or "") in network:
                return True
    return bool(urllib.request.proxy_bypass(host_of(address)))
