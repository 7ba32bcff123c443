"""The download cache. It has the layout of Bazel's repository cache, so both share it."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.base.reporting import say
from enginekiln.fetch.origins import origin_of
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.transport import TransferError, redact

DOWNLOADS = "repository/content_addressable/sha256"
_PARALLEL_DOWNLOADS = 4


def stored_path(sha256: str) -> Path:
    return cache_folder() / DOWNLOADS / sha256 / "file"


def fetch(pin: Pin) -> Path:
    """The pinned file, downloaded unless the cache has it whole."""
    path = stored_path(pin.sha256)
    if not (path.is_file() and sha256_of(path) == pin.sha256):
        say(f"Downloading {pin.file}")
        _download(pin)
    return path


def fetch_all(pins: Iterable[Pin]) -> list[Path]:
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        return list(pool.map(fetch, pins))
    finally:
        pool.shutdown(cancel_futures=True)


def hashed(pin: Pin) -> Pin:
    """For a pin that has no hash yet: that of the file which its origin gives now."""
    return pin if pin.sha256 else pin._replace(sha256=_download(pin))


def add(write: Callable[[Path], None], expected: str = "") -> str:
    """Keep the file that `write` makes, if it has the hash that is expected. Gives its hash."""
    with atomic.scratch_beside(cache_folder() / "repository/download") as scratch:
        write(scratch)
        found = sha256_of(scratch)
        if expected in ("", found):
            stored_path(found).parent.mkdir(parents=True, exist_ok=True)
            scratch.replace(stored_path(found))
        return found


def _download(pin: Pin) -> str:
    origin, failures = origin_of(pin), list[str]()
    for transport, url in origin.sources(pin, failures):
        try:
            found = add(partial(transport.download, url, name=pin.file), pin.sha256)
        except TransferError as error:
            failures.append(str(error))
            continue
        if pin.sha256 in ("", found):
            return found
        shown = redact(url).partition("?")[0]
        failures.append(f"{shown}: its sha256 is {found}, but the pin is {pin.sha256}")
    causes = "".join(f"\n  {cause}" for cause in failures or ["no configured index lists it"])
    raise InputError(
        f"cannot get {pin.file}:{causes}\nCheck the pin, the network and {origin.settings}."
    )
