"""Re-pins toolchain locks from the requirements that each one lists.

`conda` names every package to keep, so a lock holds no dependency that nothing loads;
`conda_alone` packages are solved apart from those.
`pypi` packages come with their dependencies, and `pypi_alone` ones without.
"""

import asyncio
import os
import re
import sys
from pathlib import Path

import rattler

from enginekiln.base import atomic, document
from enginekiln.base.errors import exit_code_of
from enginekiln.fetch.conda_client import conda_client
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.toolchains import load_conda_libraries
from enginekiln.lanes.resolver import Policy, resolve_requirements
from enginekiln.lanes.target import DEFAULT_PYTHON, Target

_OLDEST_HOST = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


def _solve_conda(specs: list[str]) -> list[Pin]:
    build = rattler.BuildString("0")
    host = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version in _OLDEST_HOST.items()
    ]
    channel = conda_client(load_conda_libraries).channel_urls[0]
    records = asyncio.run(rattler.solve([channel], specs, virtual_packages=host))
    kept = {re.split(r"[=<>[]", spec)[0] for spec in specs}
    return [
        Pin(r.name.normalized, str(r.version), r.file_name, (r.sha256 or b"").hex(), r.subdir)
        for r in records
        if r.name.normalized in kept
    ]


def relock(path: Path) -> None:
    lock = document.parse(path.read_bytes(), str(path), dict)
    target = Target(python=lock.get("python", DEFAULT_PYTHON))
    pins = [
        pin for key in ("conda", "conda_alone") if key in lock for pin in _solve_conda(lock[key])
    ]
    for key in ("pypi", "pypi_alone"):
        if key in lock:
            policy = Policy(alone=key == "pypi_alone")
            pins += resolve_requirements(lock[key], target, policy).pins
    lock["packages"] = [pin.fields() for pin in sorted(pins, key=lambda pin: pin.name)]
    atomic.write_bytes(path, document.render(lock))


def main() -> None:
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    for name in sys.argv[1:]:
        relock(Path(name))


if __name__ == "__main__":
    os._exit(exit_code_of(main))  # rattler's threads sometimes crash a normal exit.
