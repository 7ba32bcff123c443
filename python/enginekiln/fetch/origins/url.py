"""A wheel at an address."""

import re

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, say
from enginekiln.fetch import access, resolved_refs, store
from enginekiln.fetch.index_page import link_to
from enginekiln.fetch.origins.origin import Origin, Source, Wanted
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.transport import TransferError, redact

_IS_A_LOGIN = re.compile(r"(?i)\?.*(token|sig|key|credential|auth|secret|password)[\w-]*=")
# For this command, the whole address of each one whose query is a login.
_signed: dict[str, str] = {}


def _sources(pin: Pin, _: list[str]) -> list[Source]:
    url = str(pin.location)
    return [Source(pip_client().transport, _signed.get(url, url))]


def _identify(address: str, _: Wanted) -> Pin:
    link = link_to(access.set_login_aside(address))
    url = whole = redact(link.url)
    if _IS_A_LOGIN.search(whole):
        _signed[url := whole.partition("?")[0]] = whole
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
    return pin._replace(sha256=_as_first_seen(pin, url))


def _as_first_seen(pin: Pin, url: str) -> str:
    """With no hash given, the first use pins the file."""
    seen, transport = resolved_refs.last(url), pip_client().transport
    at_hand = seen if seen and seen.is_at_hand else None
    try:
        stamp = transport.brief().stamp(_signed.get(url, url))
    except TransferError as error:
        if at_hand:
            note(f"the server gave no answer, so its last one is used: {error}")
            return at_hand.sha256
        stamp = ""
    if at_hand and stamp and stamp == at_hand.stamp:
        return at_hand.sha256
    say(f"Downloading {pin.file}")
    found = store.hashed(pin).sha256
    if seen and found != seen.sha256:
        raise InputError(
            f"the file at {url} has changed since it was first used here. To take the new one, "
            f"end the URL with #sha256={found}. The old one had {seen.sha256}."
        )
    resolved_refs.record(url, resolved_refs.ResolvedRef(found, stamp))
    return found


ORIGIN = Origin(
    "url",
    "whether the file was replaced; if so, pin it again. A login goes in .netrc",
    _sources,
    spec=r"((?:https?|file)://.+)",
    identify=_identify,
)
