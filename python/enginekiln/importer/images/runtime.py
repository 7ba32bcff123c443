"""Lists the Python packages and files that a lane's image has before its patches apply."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from enginekiln.fetch.origins.image import pin_in
from enginekiln.fetch.pin import Pin
from enginekiln.importer.images.environment import BOOKKEEPING, Environment
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.releases import base_wheel, named_files
from enginekiln.wheels.wheel import Wheel


class Provided(NamedTuple):
    """A package of the lane's image."""

    version: str
    release: Callable[[], Release]  # Returns what its patches apply to.
    # The sha256 of each file, or None if the imported image has no such version to compare with.
    files: dict[str, str] | None = None
    build: str = ""  # The sha256 of its file WHEEL.


def is_same_release(one: str, other: str) -> bool:
    """Compare two versions without their local parts, such as `+cu130`."""
    try:
        return Version(Version(one).public) == Version(Version(other).public)
    except InvalidVersion:
        return one == other


def runtime_of(lock: Lane, base: Environment | None, theirs: Environment) -> dict[str, Provided]:
    """Return the lane's packages by name. Those with the name "" are files of no package.

    A lane that is pinned to an image keeps the packages of that `base`, except for its overrides.
    """
    engine, pins = lock.release.wheel.name, list(lock.runtime)
    runtime = {}
    if base:
        runtime = {
            name: each for name, each in _in_image(base).items() if name not in lock.packages
        }
        pins = [pin for pin in pins if pin.name in lock.packages]

    def is_comparable(pin: Pin) -> bool:
        own = theirs.packages.get(pin.name)
        return bool(own and is_same_release(own.version, pin.version))

    runtime |= {pin.name: Provided(pin.version, partial(Release, pin)) for pin in pins}
    compared = list(filter(is_comparable, pins))
    named_files(compared)  # Downloads them in parallel.
    releases = {pin.name: Release(pin) for pin in compared} | {engine: lock.release}
    return runtime | {name: _in_wheel(release) for name, release in releases.items()}


def _in_wheel(release: Release) -> Provided:
    files = {}
    with Wheel(base_wheel(release)) as wheel:
        for member in wheel.names:
            name = re.sub(r"^[^/]*\.data/(purelib|platlib)/", "", member)
            if not (BOOKKEEPING.match(name) or re.match(r"[^/]*\.data/", name)):
                files[name] = wheel.row(member).sha256
        build = wheel.row(f"{wheel.dist_info}/WHEEL").sha256
    return Provided(release.version, lambda: release, files, build)


def _in_image(base: Environment) -> dict[str, Provided]:
    def release(name: str) -> Release:
        return Release(pin_in(base.image, base.packages[name].installed))

    files: dict[str, dict[str, str]] = {name: {} for name in ("", *base.packages)}
    for name, file in base.files.items():
        files[file.owner][name] = file.sha256
    runtime = {"": Provided("", partial(release, ""), files[""])}
    for name, package in base.packages.items():
        runtime[name] = Provided(
            package.version, partial(release, name), files[name], package.build
        )
    return runtime
