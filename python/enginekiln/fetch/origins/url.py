"""Downloads a wheel from a URL that the user names."""

import re

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.fetch import resolved_refs, store, urls
from enginekiln.fetch.index_page import link_to
from enginekiln.fetch.origins.origin import Download, Origin, PackageQuery
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.transport import TransferError

_TOKEN_IN_QUERY = re.compile(r"(?i)\?.*(token|sig|key|credential|auth|secret|password)[\w-]*=")
# Maps a URL to its full form, if its query holds a token. A lane stores only the bare URL.
_signed_urls: dict[str, str] = {}


def _downloads(pin: Pin, _: list[str]) -> list[Download]:
    url = str(pin.location)
    return [Download.over(pip_client().transport, _signed_urls.get(url, url), pin)]


def _identify(address: str, _: PackageQuery) -> Pin:
    link = link_to(urls.set_login_aside(address))
    url = whole = urls.redact(link.url)
    if _TOKEN_IN_QUERY.search(whole):
        _signed_urls[url := whole.partition("?")[0]] = whole
    if not link.file.endswith(".whl"):
        raise InputError(
            f"{url} is no wheel. Name a .whl file there, a repository as git+URL@COMMIT, or an "
            "index with --index."
        )
    if "#" in address and not link.sha256:
        raise InputError(f"after {url}, write the hash as #sha256= and 64 hex digits.")
    pin = Pin.of_wheel(link.file)._replace(origin=ORIGIN.name, location=url)
    if link.sha256:
        store.fetch(pin := pin._replace(sha256=link.sha256))
        resolved_refs.record(url, resolved_refs.ResolvedRef(pin.sha256, ""))
        return pin
    return pin._replace(sha256=_hash_on_first_use(pin, url))


def _hash_on_first_use(pin: Pin, url: str) -> str:
    """Return the hash of a file whose URL names none.

    Refuse it if it has changed since its first use on this machine.
    """
    resolved, transport = resolved_refs.last(url), pip_client().transport
    stored = resolved if resolved and store.has(resolved.sha256) else None
    try:
        revision = transport.brief().validator(_signed_urls.get(url, url))
    except TransferError:  # The download below tries harder, and reports any failure.
        revision = ""
    if stored and revision and revision == stored.revision:
        return stored.sha256
    say(f"Downloading {pin.file}")
    found = store.hashed(pin).sha256
    if resolved and found != resolved.sha256:
        raise InputError(
            f"the file at {url} has changed since it was first used here. To take the new one, "
            f"end the URL with #sha256={found}. The old one had {resolved.sha256}."
        )
    resolved_refs.record(url, resolved_refs.ResolvedRef(found, revision))
    return found


ORIGIN = Origin(
    "url",
    "whether the file was replaced; if so, pin it again. A login goes in .netrc",
    _downloads,
    spec=r"((?:https?|file)://.+)",
    identify=_identify,
)
