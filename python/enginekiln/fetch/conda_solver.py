"""Resolves requirements to pins of conda-forge's packages."""

import asyncio
import multiprocessing
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from enginekiln.base.errors import InputError
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.fetch.conda_client import conda_client
from enginekiln.fetch.pin import Pin

OLDEST_GLIBC = "2.28"


def name_in(requirement: str) -> str:
    return re.split(r"[ =<>!~[]", requirement)[0]


def solve(
    requirements: Sequence[str], cpu: str, glibc: str = OLDEST_GLIBC, beside: Sequence[Pin] = ()
) -> list[Pin]:
    """Pin the requirements and all that they need. They must work with the pins in `beside`."""
    channel = conda_client().channel_urls[0]
    # A child process solves, because rattler's threads sometimes crash a normal exit.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_solve, channel, requirements, cpu, glibc, beside).result()


def _solve(
    channel: str, requirements: Sequence[str], cpu: str, glibc: str, beside: Sequence[Pin]
) -> list[Pin]:
    import rattler.exceptions  # noqa: PLC0415 - from the bootstrap lock

    build = rattler.BuildString("0")
    host = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version in {"__glibc": glibc, "__linux": "4.18", "__unix": "0"}.items()
    ]
    subdir = "linux-64" if cpu == DEFAULT_CPU else f"linux-{cpu}"
    platforms: list[Any] = [subdir, "noarch"]
    fixed = [f"{pin.name}=={pin.version}" for pin in beside]
    solving = rattler.solve(
        [channel], requirements, platforms=platforms, virtual_packages=host, constraints=fixed
    )
    try:
        records = asyncio.run(solving)
    except rattler.exceptions.InvalidMatchSpecError as error:
        raise InputError(f"{error}. Write a requirement like name=1.2.") from None
    except (rattler.exceptions.SolverError, rattler.exceptions.GatewayError) as error:
        raise InputError(f"your conda-forge fails for {subdir}: {error}") from None
    return sorted(
        Pin(r.name.normalized, str(r.version), r.file_name, (r.sha256 or b"").hex(), r.subdir)
        for r in records
    )
