"""The download cache. It has the layout of Bazel's repository cache, so both share it."""

import fcntl
import hashlib
import os
import stat
import sys
import threading
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from enginekiln import atomic
from enginekiln.errors import InputError
from enginekiln.fetch.conda_client import conda_client
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.transport import TransferError, Transport, redact
from enginekiln.folders import cache_folder, project_folder
from enginekiln.pin import Pin, read_lock, sha256_of

_PARALLEL_DOWNLOADS = 4
_SETTINGS_LOCK = threading.RLock()


def stored_path(sha256: str) -> Path:
    return cache_folder() / "repository/content_addressable/sha256" / sha256 / "file"


def fetch(pin: Pin) -> Path:
    """The pinned file, downloaded unless the cache has it whole."""
    path = stored_path(pin.sha256)
    if path.is_file() and sha256_of(path) == pin.sha256:
        return path
    print(f"Downloading {pin.file}", file=sys.stderr, flush=True)
    failures: list[str] = []
    for transport, url in _sources(pin, failures):
        try:
            with atomic.replacing(path) as scratch:
                transport.download(url, scratch, pin.file)
                if (found := sha256_of(scratch)) != pin.sha256:
                    raise TransferError(
                        f"{redact(url)}: its sha256 is {found}, but the pin is {pin.sha256}"
                    )
        except TransferError as error:
            failures.append(str(error))
        else:
            return path
    causes = "".join(f"\n  {cause}" for cause in failures or ["no configured index lists it"])
    settings = (
        "your .condarc" if pin.subdir else "HF_ENDPOINT" if pin.model else "`pip config list`"
    )
    raise InputError(f"cannot get {pin.file}:{causes}\nCheck the pin, the network and {settings}.")


def fetch_all(pins: Iterable[Pin]) -> list[Path]:
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        return list(pool.map(fetch, pins))
    finally:
        pool.shutdown(cancel_futures=True)


def _sources(pin: Pin, failures: list[str]) -> Iterator[tuple[Transport, str]]:
    if pin.subdir:
        with _SETTINGS_LOCK:
            conda = conda_client(load_conda_libraries)
        for channel in conda.channel_urls:
            yield conda.transport, f"{channel}/{pin.subdir}/{pin.file}"
    else:
        with _SETTINGS_LOCK:
            pip = pip_client()
        if pin.model:
            hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
            yield pip.transport, f"{hub}/{pin.model}/resolve/{pin.version}/{pin.file}"
            return
        for link in pip.links(pin.name, failures):
            if link.file == pin.file:
                yield pip.transport, link.url


def folder_for(name: str, pins: Iterable[Pin]) -> Path:
    """Where this exact set of packages is unpacked."""
    digest = hashlib.sha256("".join(pin.sha256 for pin in pins).encode()).hexdigest()
    return cache_folder() / "tools" / f"{name}-{digest[:16]}"


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep other processes from making `path` at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Keep other processes from changing a user's folder, and leave no lock file in it."""
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    with exclusive(cache_folder() / "locks" / name):
        yield


def unzip(wheels: Iterable[Path], folder: Path) -> None:
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            for member in wheel.infolist():
                written = wheel.extract(member, folder)
                if member.external_attr >> 16 & stat.S_IXUSR:
                    os.chmod(written, 0o755)


def unpacked_wheels(lock_name: str) -> Path:
    """A folder with the wheels of one of the toolchains' locks."""
    pins = read_lock(project_folder() / f"third_party/toolchains/{lock_name}.json")
    folder = folder_for(lock_name, pins)
    with exclusive(folder):
        if not folder.is_dir():
            with atomic.replacing(folder) as scratch:
                # In this thread, as it may hold the settings' lock.
                unzip(map(fetch, pins), scratch)
    return folder


def load_conda_libraries() -> None:
    """Make rattler (the channel's default address, unpacking) and a YAML parser importable."""
    if (folder := os.fspath(unpacked_wheels("bootstrap"))) not in sys.path:
        sys.path.insert(0, folder)
