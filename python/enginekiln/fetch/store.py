"""Keeps downloads by their hash, in the layout of Bazel's repository cache, so both share it."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.base.reporting import detail, say
from enginekiln.base.sharing import link_or_copy
from enginekiln.fetch import offline
from enginekiln.fetch.origins import origin_of
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.transport import TransferError
from enginekiln.fetch.urls import shown

REPOSITORY = "repository"  # The folder of our cache that is also Bazel's repository cache.
DOWNLOADS = f"{REPOSITORY}/{offline.FILES}"
_PARALLEL_DOWNLOADS = 4


def stored_path(sha256: str) -> Path:
    return offline.path_in(cache_folder() / REPOSITORY, sha256)


def has(sha256: str) -> bool:
    return stored_path(sha256).is_file()


def is_intact(sha256: str) -> bool:
    """Say whether the store has the file, and its content still has this hash."""
    return has(sha256) and sha256_of(stored_path(sha256)) == sha256


def _take_copy(sha256: str) -> bool:
    """Store the offline folder's copy of a file, and say whether it has an intact one."""
    copy = offline.copy_of(sha256)
    return copy is not None and add(partial(link_or_copy, copy), sha256) == sha256


def needs_download(pin: Pin) -> bool:
    """Say whether a file must come from its origin, after storing any copy that is at hand.

    With an offline folder, a file that would need the network is an error.
    """
    if is_intact(pin.sha256) or _take_copy(pin.sha256):
        return False
    if not origin_of(pin).is_local:
        offline.refuse_download(pin.file, pin.file, is_damaged=bool(offline.copy_of(pin.sha256)))
    return True


def take_offline_folder() -> None:
    """Put the offline folder's files into the cache, where Bazel looks for its own downloads."""
    for copy in offline.all_copies():
        if not has(sha256 := copy.parent.name) and not _take_copy(sha256):
            continue
        # By these empty files, Bazel knows the URLs for which it may use a download.
        for marker in copy.parent.glob("id-*"):
            stored_path(sha256).with_name(marker.name).touch()


def fetch(pin: Pin) -> Path:
    """Return the path of the pinned file, and download it first unless it is intact."""
    if needs_download(pin):
        say(f"Downloading {pin.file}")
        _download(pin)
    return stored_path(pin.sha256)


def fetch_all(pins: Iterable[Pin]) -> list[Path]:
    """Fetch several files in parallel, and report them in one line."""
    pins = list(pins)
    # After a failure, `map` cancels the downloads that have not started.
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        if missing := list(compress(pins, pool.map(needs_download, pins))):
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            say(f"Downloading {missing[0].file}{others}")
            list(pool.map(_download, missing))
    return [stored_path(pin.sha256) for pin in pins]


def hashed(pin: Pin) -> Pin:
    """Complete a pin that has no hash yet, by downloading the file that its origin has now."""
    return pin if pin.sha256 else pin._replace(sha256=_download(pin))


def add(write: Callable[[Path], object], expected: str = "") -> str:
    """Return the hash of the file that `write` makes, and store it unless another was expected."""
    with atomic.scratch_beside((cache_folder() / DOWNLOADS).with_name("download")) as scratch:
        write(scratch)
        found = sha256_of(scratch)
        if expected in ("", found):
            stored_path(found).parent.mkdir(parents=True, exist_ok=True)
            scratch.replace(stored_path(found))
        return found


def _download(pin: Pin) -> str:
    """Try each place that may have the file, and return the hash of the file that is stored."""
    origin, failures = origin_of(pin), list[str]()
    for download in origin.downloads(pin, failures):
        detail(f"Getting {shown(download.url)}")
        try:
            found = add(download.write, pin.sha256)
        except TransferError as error:
            failures.append(str(error))
            continue
        if pin.sha256 in ("", found):
            return found
        failures.append(
            f"{shown(download.url)}: its sha256 is {found}, but the pin is {pin.sha256}"
        )
    causes = "".join(
        f"\n  {cause}" for cause in dict.fromkeys(failures) or ["no configured index lists it"]
    )
    raise InputError(
        f"cannot get {pin.file}:{causes}\nCheck the pin, the network and {origin.advice}."
    )
