"""Re-pins toolchain locks from the requirements that each one lists.

`conda` names every package to keep, so a lock holds no dependency that nothing loads;
`conda_alone` packages are solved apart from those, and so is `conda_data`, which is never run
and is taken from x86_64's packages on any machine.
`pypi` packages come with their dependencies, and `pypi_alone` ones without.
A lock with `over` is solved to work with the lock of that name, whose packages its own replace.

A lock in a CPU's folder is for machines with that CPU. If it is new, it takes the requirements of
the x86_64 one. One with only conda packages, such as Bazel's own, needs nothing but python3.
"""

# ruff: noqa: PLC0415

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "python"))

from enginekiln.base import atomic, document
from enginekiln.base.errors import exit_code_of
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.fetch.conda_solver import OLDEST_GLIBC, name_in, solve
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.lanes.platforms import PLATFORMS
from enginekiln.lanes.target import DEFAULT_PYTHON, Target


def _solve_conda(specs: list[str], cpu: str, glibc: str, beside: list[Pin]) -> list[Pin]:
    kept = set(map(name_in, specs))
    pins = solve(specs, cpu, glibc, [pin for pin in beside if pin.name not in kept])
    return [pin for pin in pins if pin.name in kept]


def _pins_below(path: Path, lock: document.Fields) -> list[Pin]:
    """Return the pins of `conda` in the lock that this one is laid over, if any."""
    if "over" not in lock:
        return []
    below = path.with_name(f"{lock['over']}.json")
    names = set(map(name_in, document.read(below, dict)["conda"]))
    return [pin for pin in read_lock(below) if pin.name in names]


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
    glibc, pins = lock.get("glibc", OLDEST_GLIBC), []
    below = _pins_below(path, lock)
    for key, solved_for in {"conda": cpu, "conda_alone": cpu, "conda_data": DEFAULT_CPU}.items():
        pins += _solve_conda(lock[key], solved_for, glibc, below) if key in lock else []
    for key in ("pypi", "pypi_alone"):
        pins += _solve_pypi(lock[key], target, key == "pypi_alone", like) if key in lock else []
    lock["packages"] = [pin.fields() for pin in sorted(pins, key=lambda pin: pin.name)]
    atomic.write_bytes(path, document.render(lock))


def main() -> None:
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    for name in sys.argv[1:]:
        relock(Path(name))


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
