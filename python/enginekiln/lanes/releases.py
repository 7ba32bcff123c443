"""Turns a lane's name, a release or a wheel's path into files on disk."""

import functools
import hashlib
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from enginekiln.base import atomic, document
from enginekiln.base.derived import kept
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.reporting import note, warn
from enginekiln.engines import find_engine
from enginekiln.engines.engine import Engine
from enginekiln.engines.sdist import index_sdist
from enginekiln.engines.source import SourceTree, open_tree
from enginekiln.fetch import store
from enginekiln.fetch.index_page import Link
from enginekiln.fetch.origins import origins
from enginekiln.fetch.origins.origin import Origin
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.fetch.pip_client import is_remote, pip_client
from enginekiln.lanes.lane import Lane, Release, all_locks, find_lane
from enginekiln.lanes.platforms import PLATFORMS, installs_on
from enginekiln.lanes.target import Target
from enginekiln.wheels.wheel import Wheel, WheelName

_OLDEST_GLIBC, _NEWEST_GLIBC = 5, 39
_BRIEF_SECONDS = 5


class Spec(NamedTuple):
    release: Release
    target: Target
    lane: Lane | None = None
    patches: Path | None = None  # The lane's series for it.


def resolve(spec: str, target: Target) -> Spec:
    """A lane has its own target. So has a wheel its CPU, and a lane with no lock for this one."""
    for origin in reversed(origins().values()):
        if origin.spec and (match := re.fullmatch(origin.spec, spec, re.S)):
            wheel = _wheel_at(origin, match[1])
            cpus = (cpu for cpu in (target.cpu, *PLATFORMS) if installs_on(wheel.file, cpu))
            return Spec(Release(wheel), target._replace(cpu=next(cpus, target.cpu)))
    if not re.search(r"[=<>~@]", spec):
        name, _, companion = spec.partition("/")
        lane = find_lane(name)
        lane = lane.lock_for(target.cpu) or lane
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
    for lane in all_locks():
        pin = lane.release.wheel
        if (pin.name, Version(pin.version), lane.target[:2]) == (engine.name, version, target[:2]):
            return lane.release
    pip = pip_client()
    question = repr((engine.name, str(version), *target[:2], pip.indexes, pip.find_links))
    answer = cache_folder() / "releases" / hashlib.sha256(question.encode()).hexdigest()
    # Files are added to a release and withdrawn, so the last answer only stands in for an index
    # that gives none. With one at hand, no index is worth a long wait.
    last = _last_answer(answer)
    at_hand = [pin for pin in last or () if pin]
    if at_hand and all(store.stored_path(pin.sha256).is_file() for pin in at_hand):
        timeout = min(pip.transport.timeout, _BRIEF_SECONDS)
        pip = pip._replace(transport=pip.transport._replace(retries=0, timeout=timeout))
    else:
        at_hand = []
    failures: list[str] = []
    listed = list(pip.links(engine.name, failures))
    if failures:
        listed += (Link(pin.file, "", pin.sha256) for pin in at_hand)
    links = _choose_files(listed, engine, version, target, failures)
    if failures:
        instead = (
            "its last answer is used" if not all(link.url for link in links) else "it is skipped"
        )
        note(f"an index gave no answer, so {instead}: {failures[0]}")
    if (reason := links[0].yanked) is not None:
        warn(f"{links[0].file} was withdrawn from the index: {reason or 'it gives no reason'}")
    spelled = str(parse_wheel_filename(links[0].file)[1])
    pins = (Pin(engine.name, spelled, link.file, link.sha256 or "") for link in links)
    release = Release(*map(store.hashed, pins))
    if release != last and all(link.sha256 or is_remote(link.url) for link in links):
        atomic.write_bytes(answer, document.render(release.fields()))
    return release


def _last_answer(path: Path) -> Release | None:
    with suppress(FileNotFoundError, InputError):
        return document.parse(path.read_bytes(), str(path), Release.from_fields)
    return None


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
    known = [lane.release for lane in all_locks()]
    known += filter(None, map(_last_answer, sorted(cache_folder().glob("releases/[0-9a-f]*"))))
    own = (release for release in dict.fromkeys(known) if release.wheel.name == engine.name)
    return [release for release in own if store.stored_path(release.wheel.sha256).is_file()]


def best_wheel(files: Iterable[str], target: Target) -> str | None:
    """The wheel for this target that needs the oldest glibc, in its latest build."""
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
    parsed = {file: parse_wheel_filename(file) for file in sorted(files)}
    ranked = {
        file: (-min(rank[tag] for tag in own if tag in rank), build)
        for file, (_, _, build, own) in parsed.items()
        if not own.isdisjoint(rank)
    }
    return max(ranked, key=ranked.__getitem__, default=None)


def runs_on(link: Link, target: Target) -> bool:
    """By the Python that the index says it requires. A target names no patch release."""
    try:
        required = SpecifierSet(str(link.requires_python or ""))
    except InvalidSpecifier:
        return True
    return any(f"{target.python}.{patch}" in required for patch in (0, 99))


def _choose_files(
    listed: list[Link], engine: Engine, version: Version, target: Target, failures: list[str]
) -> list[Link]:
    """The wheel, and any sdist. A withdrawn file counts only if there is no other."""
    wheels: dict[str, Link] = {}
    sdists = []
    versions = set()
    for link in listed:
        with suppress(ValueError):  # Not the name of a package's file.
            if link.file.endswith(".tar.gz") and engine.uses_sdist:
                if parse_sdist_filename(link.file) == (engine.name, version):
                    sdists.append(link)
            elif (named := parse_wheel_filename(link.file))[0] == engine.name:
                if link.yanked is None:
                    versions.add(named[1])
                if named[1] == version:
                    wheels.setdefault(link.file, link)
    usable = [file for file, link in wheels.items() if runs_on(link, target)]
    offered = [file for file in usable if wheels[file].yanked is None]
    if best := best_wheel(offered, target) or best_wheel(usable, target):
        return [wheels[best], *sorted(sdists, key=lambda link: link.yanked is not None)[:1]]
    newest = " ".join(map(str, sorted(versions)[-8:]))
    cpus = [cpu for cpu in PLATFORMS if best_wheel(usable, target._replace(cpu=cpu))]
    hints = [
        *failures,
        *(f"It has one for {cpu}. Give --cpu {cpu}, or choose another release." for cpu in cpus),
        *(f"{f} needs Python {w.requires_python}" for f, w in wheels.items() if f not in usable),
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
