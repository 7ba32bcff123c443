"""Re-pins toolchain locks from the requirements that each one lists.

`conda` names every package to keep, so a lock holds no dependency that nothing loads;
`conda_alone` packages are solved apart from those, and so is `conda_data`, which is never run
and is taken from x86_64's packages on any machine.
`pypi` packages come with their dependencies, and `pypi_alone` ones without.

A lock in a CPU's folder is for machines with that CPU. If it is new, it takes the requirements of
the x86_64 one. One with only conda packages, such as Bazel's own, needs nothing but python3.
"""

# ruff: noqa: PLC0415

import asyncio
import os
import re
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "python"))

from enginekiln.base import atomic, document
from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.fetch.conda_client import conda_client
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.lanes.platforms import PLATFORMS
from enginekiln.lanes.target import DEFAULT_PYTHON, Target

_OLDEST_HOST = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


def _solve_conda(specs: list[str], cpu: str, glibc: str) -> list[Pin]:
    channel = conda_client().channel_urls[0]
    import rattler.exceptions  # Fetched on first use.

    build = rattler.BuildString("0")
    host = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version in (_OLDEST_HOST | {"__glibc": glibc}).items()
    ]
    subdir = "linux-64" if cpu == DEFAULT_CPU else f"linux-{cpu}"
    platforms: list[Any] = [subdir, "noarch"]
    solving = rattler.solve([channel], specs, platforms=platforms, virtual_packages=host)
    try:
        records = asyncio.run(solving)
    except rattler.exceptions.InvalidMatchSpecError as error:
        raise InputError(f"{error}. Write a requirement like name=1.2[build=h0_*].") from None
    except (rattler.exceptions.SolverError, rattler.exceptions.GatewayError) as error:
        raise InputError(f"your conda-forge fails for {subdir}: {error}") from None
    kept = {re.split(r"[=<>[]", spec)[0] for spec in specs}
    return [
        Pin(r.name.normalized, str(r.version), r.file_name, (r.sha256 or b"").hex(), r.subdir)
        for r in records
        if r.name.normalized in kept
    ]


def _solve_pypi(requirements: list[str], target: Target, alone: bool, like: list[Pin]) -> list[Pin]:
    from enginekiln.lanes.resolver import Policy, resolve_requirements

    preferred = tuple(f"{pin.name}=={pin.version}" for pin in like if not pin.subdir)
    return resolve_requirements(requirements, target, Policy(preferred, alone=alone)).pins


def relock(path: Path) -> None:
    cpu = path.parent.name if path.parent.name in PLATFORMS else DEFAULT_CPU
    usual = path if cpu == DEFAULT_CPU else path.parent.with_name(path.name)
    listing = path if path.exists() else usual
    lock = document.read(listing, dict)
    target = Target(cpu, lock.get("python", DEFAULT_PYTHON))
    like = read_lock(usual) if usual != path and usual.exists() else []
    glibc, pins = lock.get("glibc", _OLDEST_HOST["__glibc"]), []
    for key, solved_for in {"conda": cpu, "conda_alone": cpu, "conda_data": DEFAULT_CPU}.items():
        pins += _solve_conda(lock[key], solved_for, glibc) if key in lock else []
    for key in ("pypi", "pypi_alone"):
        pins += _solve_pypi(lock[key], target, key == "pypi_alone", like) if key in lock else []
    lock["packages"] = [pin.fields() for pin in sorted(pins, key=lambda pin: pin.name)]
    atomic.write_bytes(path, document.render(lock))


def main() -> None:
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    for name in sys.argv[1:]:
        relock(Path(name))


if __name__ == "__main__":
    os._exit(exit_code_of(main))  # rattler's threads sometimes crash a normal exit.
