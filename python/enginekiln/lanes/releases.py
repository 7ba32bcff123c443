"""Finds a release on the package indexes, and provides its wheel and sources on disk."""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from enginekiln.base import atomic, document
from enginekiln.base.derived import cached, code_digest
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.reporting import note, say, warn
from enginekiln.engines import engine_named
from enginekiln.engines.engine import Engine
from enginekiln.engines.sdist import index_sdist
from enginekiln.engines.source import SourceTree, open_tree
from enginekiln.fetch import store
from enginekiln.fetch.index_page import Link
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.urls import is_remote, shown
from enginekiln.lanes.lane import Release, all_locks
from enginekiln.lanes.platforms import PLATFORMS
from enginekiln.lanes.source_overlay import SOURCES, overlay_source
from enginekiln.lanes.target import Target
from enginekiln.lanes.versions import is_nightly
from enginekiln.wheels.tags import LEGACY_MANYLINUX
from enginekiln.wheels.wheel import Wheel, WheelName

# The minor versions of glibc that we lock for. The newest is that of our images.
_OLDEST_GLIBC, NEWEST_GLIBC = 5, 39


def find_release(
    name: str, version_text: str, target: Target, indexes: Sequence[str] = ()
) -> Release:
    """Pin the wheel and sdist of a version. `indexes` are searched before the user's own."""
    try:
        version = Version(version_text)
    except InvalidVersion:
        raise UsageError(f"{version_text!r} is not a version. Write it like 0.28.0") from None
    for lane in () if indexes else all_locks():
        wheel, is_plain = lane.release.wheel, lane.release.is_on_an_index and not lane.indexes
        is_same_target = (lane.cpu, lane.python) == (target.cpu, target.python)
        if is_plain and is_same_target and (wheel.name, Version(wheel.version)) == (name, version):
            return lane.release
    pip = pip_client().including(indexes)
    query = repr((name, str(version), target.cpu, target.python, pip.indexes, pip.find_links))
    cache_file = cache_folder() / "releases" / hashlib.sha256(query.encode()).hexdigest()
    # An index can add and withdraw files, so we always ask. The cached answer is used only if one
    # of pip's indexes fails, and if we have one, we do not wait long.
    last = _cached_release(cache_file)
    stored = last.pins if last else []
    if stored and all(store.has(pin.sha256) for pin in stored):
        pip = pip._replace(transport=pip.transport.brief())
    else:
        stored = []
    failures: list[str] = []
    index_of: dict[str, str | None] = {}  # For each file on one of `indexes`, that index.
    listed: list[Link] = []
    for index in indexes:
        listed += pip.only(index).links(name, failures)
        if failures:  # Another index may have another build with the same version.
            raise InputError(
                f"cannot read {failures[0]}\nCheck --index, the network and the login."
            )
        index_of = {link.file: index for link in listed} | index_of
    others = [index for index in pip.indexes if index not in indexes]
    listed += pip._replace(indexes=others).links(name, failures)
    if failures:
        listed += (Link(pin.file, "", pin.sha256) for pin in stored if not pin.location)
    links = _choose_files(listed, name, version, target, failures, index_of.keys())
    if failures:
        is_cached = not all(link.url for link in links)
        instead = "its last answer is used" if is_cached else "it is skipped"
        note(f"an index gave no answer, so {instead}: {failures[0]}")
    wheel_link = links[0]
    if (reason := wheel_link.yanked) is not None:
        warn_of_withdrawal(wheel_link.file, reason)
    version_as_named = str(Version(WheelName.parse(wheel_link.file).version))
    pins = (
        Pin(name, version_as_named, link.file, link.sha256 or "", location=index_of.get(link.file))
        for link in links
    )
    wheel_pin, *sdists = map(store.hashed, pins)
    if wheel_pin.location and is_nightly(Version(version_as_named)) and is_remote(wheel_link.url):
        wheel_pin = wheel_pin._replace(url=shown(wheel_link.url))
    release = Release(wheel_pin, next(iter(sdists), None))
    if release != last and all(link.sha256 or is_remote(link.url) for link in links):
        atomic.write_bytes(cache_file, document.render(release.fields()))
    return release


def warn_of_withdrawal(what: str, reason: str) -> None:
    """Warn that a yanked file is taken, as pip takes one for an exact version."""
    warn(f"{what} was withdrawn from the index: {reason or 'it gives no reason'}")


def _cached_release(path: Path) -> Release | None:
    with suppress(FileNotFoundError, InputError):
        return document.read(path, Release.from_fields)
    return None


def pinned_companion(
    release: Release, name: str, target: Target, indexes: Sequence[str]
) -> Release | None:
    """Return the release of the package `name`, if `release` requires it with `==`."""
    with Wheel(base_wheel(release)) as wheel:
        needs = "\n".join(wheel.header_values("METADATA", "Requires-Dist"))
    exact = re.findall(r"^([\w.-]+)(?:\[.*\])? *== *([\w.+]+) *(?:;|$)", needs, re.M)
    for needed, version in exact:
        if canonical_name(needed) == name:
            return find_release(name, version, target, indexes)
    return None


def cached_releases(engine: Engine) -> list[Release]:
    """List the releases of an engine whose wheel is already downloaded."""
    known = [lane.release for lane in all_locks()]
    known += filter(None, map(_cached_release, sorted(cache_folder().glob("releases/[0-9a-f]*"))))
    own = (release for release in dict.fromkeys(known) if release.wheel.name == engine.name)
    return [release for release in own if store.has(release.wheel.sha256)]


def best_wheel(files: Iterable[str], target: Target) -> str | None:
    """Choose the wheel for a target that needs the oldest glibc, and of those the last build."""
    major, minor = map(int, target.python.split("."))
    glibcs = {f"manylinux_2_{n}": n for n in range(_OLDEST_GLIBC, NEWEST_GLIBC + 1)}
    glibcs |= LEGACY_MANYLINUX
    systems = [*sorted(glibcs, key=glibcs.__getitem__), "linux"]
    platforms = [f"{system}_{target.cpu}" for system in systems]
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
    """Say whether a file's Requires-Python allows any patch release of the target's Python."""
    try:
        required = SpecifierSet(str(link.requires_python or ""))
    except InvalidSpecifier:
        return True
    return any(f"{target.python}.{patch}" in required for patch in (0, 99))


def _choose_files(
    listed: list[Link],
    name: str,
    version: Version,
    target: Target,
    failures: list[str],
    preferred: Collection[str],
) -> list[Link]:
    """Choose a version's wheel and any sdist. A yanked file is taken only as a last resort."""
    by_version: dict[Version, dict[str, Link]] = {}
    sdists: list[tuple[Version, Link]] = []
    uses_sdist = (engine := engine_named(name)) and engine.uses_sdist
    for link in listed:
        with suppress(ValueError):  # Not the name of a package's file.
            if link.file.endswith(".tar.gz") and uses_sdist:
                project, found = parse_sdist_filename(link.file)
                sdists += [(found, link)] if project == name else []
                continue
            project, found, _, _ = parse_wheel_filename(link.file)
            if project == name:
                by_version.setdefault(found, {}).setdefault(link.file, link)
    versions = [
        v for v, links in by_version.items() if any(x.yanked is None for x in links.values())
    ]
    # As for pip, 1.0 also means 1.0+cu129, and any current file comes before a yanked one.
    matching = [v for v in by_version if version in (v, Version(v.public))]
    version = max(
        matching,
        key=lambda v: (
            v in versions,
            any(file in preferred for file in by_version[v]),
            v == version,
            v,
        ),
        default=version,
    )
    wheels = by_version.get(version, {})
    # A version such as 1.0+cu129 is built from the sdist of 1.0. Other local versions may not be.
    own = Version(version.public) if re.fullmatch(r"cu\d+", version.local or "") else version
    sources = [link for found, link in sdists if found in (version, own)]
    usable = [file for file, link in wheels.items() if runs_on(link, target)]
    current = [file for file in usable if wheels[file].yanked is None]
    if best := best_wheel(current, target) or best_wheel(usable, target):
        return [wheels[best], *sorted(sources, key=lambda link: link.yanked is not None)[:1]]
    newest = " ".join(map(str, sorted(versions)[-8:]))
    cpus = [cpu for cpu in PLATFORMS if best_wheel(usable, target._replace(cpu=cpu))]
    hints = [
        *failures,
        *(f"It has one for {cpu}. Give --cpu {cpu}, or choose another release." for cpu in cpus),
        *(f"{f} needs Python {w.requires_python}" for f, w in wheels.items() if f not in usable),
        f"The newest releases are: {newest}" if newest else "See `pip config list`.",
    ]
    raise InputError(
        f"no configured index has a wheel of {name} {version} for {target}.\n" + "\n".join(hints)
    )


def derived_folder(*pins: Pin) -> Path:
    """Return the cache folder for what is made from these pins by this version of our code."""
    files = " ".join(f"{pin.sha256} {pin.file}" for pin in pins)
    digest = hashlib.sha256(f"{files} {code_digest()}".encode())
    return cache_folder() / "derived" / digest.hexdigest()[:32]


def named_file(pin: Pin) -> Path:
    """Fetch a pinned file, and return a link to it that has its real name, as wheels need."""
    return named_files([pin])[0]


def named_files(pins: Sequence[Pin]) -> list[Path]:
    """Do what `named_file` does for several pins, with parallel downloads."""
    paths = [derived_folder(pin) / pin.file for pin in pins]
    for path, stored in zip(paths, store.fetch_all(pins), strict=True):
        if path.resolve() != stored.resolve():
            with atomic.replacing(path) as link:
                link.symlink_to(stored.resolve())
    return paths


def sources_folder(release: Release) -> Path:
    """Return where a release's `SOURCES` are cached, and for a source tree its base wheel too."""
    return derived_folder(*release.pins) / "sources"


def _external_zips(release: Release) -> dict[str, Path]:
    return {pin.name: named_file(pin) for pin in release.externals_in_tree}


def base_wheel(release: Release) -> Path:
    """Return the wheel that a release's patches apply to. For a source tree, make it first."""
    if not (release.source and release.sdist):
        return named_file(release.wheel)
    pins = release.wheel, release.sdist, release.source

    def make(folder: Path) -> None:
        say(f"Laying {release} over the binaries of {release.wheel.file}")
        binaries, built_from, source = map(named_file, pins)
        overlay_source(
            binaries, built_from, source, release.version, folder, _external_zips(release)
        )

    return next(cached(sources_folder(release), make).glob("*.whl"))


def open_release(release: Release) -> AbstractContextManager[SourceTree]:
    """Open the source tree that a release's patches apply to."""
    if (sdist := release.sdist) and not release.source:
        cached(
            sources_folder(release),
            lambda out: index_sdist(
                named_file(sdist), out / SOURCES, _external_zips(release), release.folders
            ),
        )
    return open_tree(base_wheel(release), sdist and sources_folder(release) / SOURCES)
