"""Turns a lane's name, a release or a wheel's path into files on disk."""

import functools
import hashlib
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from enginekiln.base import atomic, document
from enginekiln.base.derived import kept
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.engines import find_engine
from enginekiln.engines.engine import Engine
from enginekiln.engines.sdist import index_sdist
from enginekiln.engines.source import SourceTree, open_tree
from enginekiln.fetch import store
from enginekiln.fetch.origins import origins
from enginekiln.fetch.origins.origin import Origin
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.fetch.pip_client import Link, pip_client
from enginekiln.lanes.lane import Lane, Release, find_lane, lane_files
from enginekiln.lanes.target import Target
from enginekiln.wheels.wheel import Wheel, WheelName

_OLDEST_GLIBC, _NEWEST_GLIBC = 5, 39


class Spec(NamedTuple):
    release: Release
    target: Target
    lane: Lane | None = None
    patches: Path | None = None  # The lane's series for it.


def resolve(spec: str, target: Target) -> Spec:
    """A lane has its own target."""
    for origin in reversed(origins().values()):
        if origin.spec and (match := re.fullmatch(origin.spec, spec, re.S)):
            return Spec(Release(_wheel_at(origin, match[1])), target)
    if not re.search(r"[=<>~@]", spec):
        name, _, companion = spec.partition("/")
        lane = find_lane(name)
        if companion:
            pin, folder = lane.companion(companion)
            return Spec(Release(pin), lane.target, lane, folder)
        return Spec(lane.release, lane.target, lane, lane.patches)
    match = re.fullmatch(r"\s*([\w.-]+)\s*==\s*([^\s*,]+)\s*", spec)
    if not match:
        raise UsageError(f"{spec!r} is not one exact release. Write it like vllm==0.28.0")
    return Spec(find_release(find_engine(match[1]), match[2], target), target)


def find_release(engine: Engine, version_text: str, target: Target) -> Release:
    try:
        version = Version(version_text)
    except InvalidVersion:
        raise UsageError(f"{version_text!r} is not a version. Write it like 0.28.0") from None
    for lane in map(Lane.read, lane_files().values()):
        pin = lane.release.wheel
        if (pin.name, Version(pin.version), lane.target[:2]) == (engine.name, version, target[:2]):
            return lane.release
    # An index never changes a file, so its answer is kept, and later builds work offline.
    pip = pip_client()
    question = repr((engine.name, str(version), *target[:2], pip.indexes, pip.find_links))
    answer = cache_folder() / "releases" / hashlib.sha256(question.encode()).hexdigest()
    if answer.is_file():
        return document.parse(answer.read_bytes(), str(answer), Release.from_fields)
    links = _ask_indexes(engine, version, target)
    pins = (Pin(engine.name, str(version), link.file, link.sha256 or "") for link in links)
    release = Release(*map(store.hashed, pins))
    if all(link.sha256 for link in links):
        atomic.write_bytes(answer, document.render(release.fields()))
    return release


def companion_release(spec: Spec, name: str) -> Release:
    """The lane's pin, or else the one that the engine asks for."""
    if spec.lane:
        return Release(spec.lane.companion(name)[0])
    with Wheel(named_file(spec.release.wheel)) as wheel:
        needs = "\n".join(wheel.header_values("METADATA", "Requires-Dist"))
    for needed, version in re.findall(r"^([\w.-]+)(?:\[.*\])? *== *([\w.]+)", needs, re.M):
        if canonical_name(needed) == name:
            return find_release(find_engine(name), version, spec.target)
    raise InputError(
        f"{spec.release} pins no version of {name}. Check that series alone, against {name}==X."
    )


def cached_releases(engine: Engine) -> list[Release]:
    """Those of the lanes, and those asked for before, whose wheel is on disk."""
    known = [Lane.read(path).release for path in lane_files().values()]
    for answer in sorted(cache_folder().glob("releases/[0-9a-f]*")):
        known.append(document.parse(answer.read_bytes(), str(answer), Release.from_fields))
    own = (release for release in dict.fromkeys(known) if release.wheel.name == engine.name)
    return [release for release in own if store.stored_path(release.wheel.sha256).is_file()]


def best_wheel(files: Iterable[str], target: Target) -> str | None:
    """The wheel for this target that needs the oldest glibc."""
    major, minor = map(int, target.python.split("."))
    platforms = [f"manylinux_2_{n}_{target.cpu}" for n in range(_OLDEST_GLIBC, _NEWEST_GLIBC + 1)]
    platforms += [
        f"{p}_{target.cpu}" for p in ("manylinux2014", "manylinux2010", "manylinux1", "linux")
    ]
    supported = [
        *tags.cpython_tags((major, minor), [f"cp{major}{minor}"], platforms),
        *tags.compatible_tags((major, minor), f"cp{major}{minor}", platforms),
    ]
    rank = {tag: index for index, tag in enumerate(supported)}
    ranked = [(rank[t], f) for f in files for t in parse_wheel_filename(f)[3] if t in rank]
    return min(ranked)[1] if ranked else None


def _ask_indexes(engine: Engine, version: Version, target: Target) -> list[Link]:
    failures: list[str] = []
    wheels: dict[str, Link] = {}
    sdists = []
    versions = set()
    for link in pip_client().links(engine.name, failures):
        if link.file == f"{engine.name}-{version}.tar.gz" and engine.uses_sdist:
            sdists.append(link)
        try:
            name, found, _, _ = parse_wheel_filename(link.file)
        except (InvalidWheelFilename, InvalidVersion):
            continue
        if name == engine.name:
            versions.add(found)
            if found == version:
                wheels.setdefault(link.file, link)
    if best := best_wheel(wheels, target):
        return [wheels[best], *sdists[:1]]
    newest = " ".join(map(str, sorted(versions)[-8:]))
    hints = [
        *failures,
        f"The newest releases are: {newest}" if newest else "See `pip config list`.",
    ]
    raise InputError(
        f"no configured index has a wheel of {engine.name} {version} for {target}.\n"
        + "\n".join(hints)
    )


def _wheel_at(origin: Origin, location: str) -> Pin:
    file = location.rpartition("/")[2]
    name = WheelName.parse(file)
    pin = Pin(find_engine(name.distribution).name, name.version, file, "")
    found = store.hashed(pin._replace(origin=origin.name, location=location))
    return found if origin.portable else pin._replace(sha256=found.sha256)


@functools.cache
def _own_digest() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def derived_folder(pin: Pin) -> Path:
    """For what is made from a pinned file. Any change to this tool starts a new folder."""
    digest = hashlib.sha256(f"{pin.sha256} {pin.file} {_own_digest()}".encode())
    return cache_folder() / "derived" / digest.hexdigest()[:32]


def named_file(pin: Pin) -> Path:
    """The pinned file under its own name, which for a wheel carries its tags."""
    path = derived_folder(pin) / pin.file
    stored = store.fetch(pin)
    with atomic.replacing(path) as link:
        link.symlink_to(stored.resolve())
    return path


def open_release(release: Release) -> AbstractContextManager[SourceTree]:
    indexed = None
    if sdist := release.sdist:
        path = derived_folder(sdist) / "sdist.zip"
        indexed = kept(path, lambda out: index_sdist(named_file(sdist), out))
    return open_tree(named_file(release.wheel), indexed)
