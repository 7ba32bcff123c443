"""Parses and stores an executor's settings, so that `start` with no options repeats them."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from enginekiln.base import atomic, document
from enginekiln.base.errors import UsageError
from enginekiln.base.size import parse_size
from enginekiln.executor.address import DEFAULT_PORT, Address
from enginekiln.gpu.arch import BACKENDS, DEFAULT_VENDOR, parse_arch

NO_GPU = "none"
_FILE = "settings.json"
_GB_PER_JOB = 2  # Enough for every action but a large compile, which says what it needs.


class Settings(NamedTuple):
    address: Address = Address("127.0.0.1", DEFAULT_PORT)
    serves: bool = True  # False for a machine that only runs workers for another's server.
    tls: bool = False
    names: tuple[str, ...] = ()  # The host names by which clients reach the server.
    store_bytes: int = 50 << 30
    worker_cache_bytes: int = 30 << 30
    jobs: int | None = None  # None: as many as the cores and memory allow.
    gpus: tuple[str, ...] | None = None  # Architectures; None: those that the driver reports.
    sandbox: bool = True  # If set, workers do not start on a machine that allows none.

    @classmethod
    def read(cls, folder: Path) -> "Settings | None":
        def build(fields: document.Fields) -> Settings:
            gpus, fields = fields["gpus"], {"sandbox": True, **fields}  # Older files lack it.
            return cls(**{name: fields[name] for name in cls._fields})._replace(
                address=Address.parse(fields["address"]),
                names=tuple(fields["names"]),
                gpus=None if gpus is None else tuple(gpus),
            )

        path = folder / _FILE
        return document.read(path, build) if path.exists() else None

    def updated(self, options: Mapping[str, object]) -> "Settings":
        """Apply the command line's options. One that is missing or None keeps its setting."""
        given = [name for name in _PARSERS if options.get(name) is not None]
        return self._replace(**{name: _PARSERS[name](options[name]) for name in given})

    def write(self, folder: Path) -> None:
        fields = self._asdict() | {"address": str(self.address)}
        atomic.write_bytes(folder / _FILE, document.render(fields))

    @property
    def uses_tls(self) -> bool:
        return self.tls or not self.address.is_loopback

    @property
    def cpu_jobs(self) -> int:
        """How many CPU actions run at a time: `jobs`, or as many as cores and memory allow."""
        if self.jobs is not None:
            return self.jobs
        return max(min(len(os.sched_getaffinity(0)), _installed_gb() // _GB_PER_JOB), 1)

    @property
    def cpu_memory_gb(self) -> int:
        """The memory that the CPU actions share. It is never too little for `jobs` usual ones."""
        return max(_installed_gb(), _GB_PER_JOB * self.cpu_jobs)


def _installed_gb() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") >> 30


def _parse_jobs(text: str) -> int | None:
    if text != "auto" and not (text.isascii() and text.isdecimal()):
        raise UsageError(f"--jobs takes a count or `auto`, not {text!r}")
    return None if text == "auto" else int(text)


def _parse_gpus(text: str) -> tuple[str, ...] | None:
    if text in ("auto", NO_GPU):
        return None if text == "auto" else ()
    archs = tuple(str(parse_arch(word)) for word in text.split(","))
    if not all(map(BACKENDS[DEFAULT_VENDOR].parse_arch, archs)):
        raise UsageError("an executor has workers only for NVIDIA GPUs. Leave the others out.")
    return archs


# How the command line's value for each setting is read.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "address": Address.parse,
    "tls": bool,
    "sandbox": bool,
    "names": lambda names: tuple(Address.parse(name).host for name in names),
    "store_bytes": parse_size,
    "worker_cache_bytes": parse_size,
    "jobs": _parse_jobs,
    "gpus": _parse_gpus,
}
