"""Resolves a SPEC: a lane, a recipe, a release, a wheel, a tree, an install or an image."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from enginekiln.base import host
from enginekiln.base.errors import InputError, UsageError
from enginekiln.engines import ENGINES, engine_named, package_name
from enginekiln.fetch import store
from enginekiln.fetch.origins import origins
from enginekiln.fetch.origins.origin import Origin, PackageQuery
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.image_settings import ImageSettings
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.nearest import nearest_binaries, repository_of
from enginekiln.lanes.platforms import PLATFORMS, installs_on
from enginekiln.lanes.recipe import Recipe, find, known_names
from enginekiln.lanes.releases import find_release
from enginekiln.lanes.target import Target
from enginekiln.lanes.versions import commit_of, revision_of
from enginekiln.wheels.manifest import Packages
from enginekiln.wheels.tags import python_for

# A value with an absolute path, or with another variable.
_OF_THE_IMAGE = re.compile(r"""(^|[\s=:,"'])/(?!/)|\$""")


class CompileOptions(NamedTuple):
    """What to compile in addition to the sources that the patches change."""

    extensions: bool = False  # Every extension, from source.
    ptx: bool = False  # PTX to machine code, so that the driver need not at the first launch.


class OriginMatch(NamedTuple):
    origin: Origin
    location: str


class Spec(NamedTuple):
    """A resolved SPEC: the release to build, the machine to build for, and any lane."""

    release: Release
    target: Target
    lane: Lane | None = None
    patches: Path | None = None  # The lane's series for this package.
    indexes: tuple[str, ...] = ()  # Searched before the user's own.
    compiling: CompileOptions = CompileOptions()
    recipe: Recipe | None = None

    @property
    def name(self) -> str:
        """The recipe's name, or else the lane's, or else the package's."""
        return (self.recipe or self.lane or self.release.wheel).name

    def launch_variables(self) -> dict[str, str]:
        """Return the server's variables outside an image, which may turn a patch on.

        Those declared for the image count too, unless they name its paths or its other variables.
        """
        settings = self.lane.image() if self.lane else ImageSettings()
        declared = settings.extended(self.recipe.image).env if self.recipe else settings.env
        kept = {name: text for name, text in declared.items() if not _OF_THE_IMAGE.search(text)}
        own = ImageSettings(env=self.recipe.env if self.recipe else {})
        return dict(ImageSettings(env=kept).extended(own).env)

    @property
    def is_whole_lane(self) -> bool:
        """Whether this is the lane's engine, and not one of its companions."""
        return bool(self.lane and self.lane.release.has_base_of(self.release))

    @property
    def compiles_ptx(self) -> bool:
        """Whether PTX is compiled. Of a lane's companions, only the pruned ones are."""
        is_listed = not self.lane or self.release.wheel.name in self.lane.pruned
        return self.compiling.ptx and (self.is_whole_lane or is_listed)

    @property
    def packages(self) -> Packages:
        """The overrides of the lane that this package's wheel must require."""
        return self.lane.packages_for(self.release.wheel.name) if self.lane else {}


def resolve(
    spec: str, target: Target, binaries: str | None = None, indexes: Sequence[str] = ()
) -> Spec:
    """Resolve a SPEC. `binaries` is the SPEC of a source tree's binaries, if not the nearest.

    The result's target may differ from `target`: a lane or a wheel may be for another Python or
    another CPU.
    """
    is_lane = spec.partition("/")[0] in known_names() and not binaries
    if not (located := origin_of_spec(spec)) and os.path.isdir(spec) and not is_lane:
        located = origin_of_spec(f"{spec}/")
    if located and located.origin.is_source_tree:
        source = pin_at(*located)
        base = resolve(binaries or nearest_binaries(source, indexes), target, None, indexes)
        return Spec(_with_source(base, source), base.target, indexes=base.indexes)
    if binaries:
        raise UsageError("--binaries goes with a source tree: git+URL@COMMIT, or a folder")
    if located:
        wheel = pin_at(*located, target.cpu)
        cpus = (cpu for cpu in (target.cpu, *PLATFORMS) if installs_on(wheel.file, cpu))
        python = python_for(wheel.file, target.python)
        target = target._replace(cpu=next(cpus, target.cpu), python=python)
        return Spec(Release(wheel), target.with_glibc_of([wheel.file]), indexes=tuple(indexes))
    if not re.search(r"[=<>~@]", spec):
        name, _, companion = spec.partition("/")
        lane, recipe = find(name)
        lane = lane.lock_for(target.cpu) or lane
        searched = tuple(dict.fromkeys([*indexes, *lane.indexes]))
        if companion:
            release, folder = lane.release_of(companion), lane.companion(companion).patches
            return Spec(release, lane.target, lane, folder, searched, recipe=recipe)
        return Spec(lane.release, lane.target, lane, lane.patches, searched, recipe=recipe)
    match = re.fullmatch(r"\s*([\w.-]+)\s*==\s*([^\s*,]+)\s*", spec)
    if not match:
        shown = re.sub(r"//\S*@", "//", spec)
        raise UsageError(f"{shown!r} is not one exact release. Write it like vllm==0.28.0")
    release = find_release(package_name(match[1]), match[2], target, indexes)
    return Spec(release, target.with_glibc_of([release.wheel.file]), indexes=tuple(indexes))


def origin_of_spec(spec: str) -> OriginMatch | None:
    """Find the origin of a SPEC that is a path, a URL, an environment or an image."""
    for origin in reversed(origins().values()):
        if origin.spec and (match := re.fullmatch(origin.spec, spec, re.S)):
            return OriginMatch(origin, match[1])
    return None


def pin_at(origin: Origin, location: str, cpu: str = "") -> Pin:
    """Fetch what a location of this origin holds, and pin it."""
    if origin.identify:
        engines = [name for name, engine in ENGINES.items() if engine.serves]
        companions = [name for name in ENGINES if name not in engines]
        return origin.identify(location, PackageQuery(engines, companions, cpu or host.cpu()))
    location = os.path.abspath(location) if origin.is_local else location
    pin = Pin.of_wheel(location.rpartition("/")[2])
    return store.hashed(pin._replace(origin=origin.name, location=location))


def _with_source(base: Spec, source: Pin) -> Release:
    """Combine a release's binaries with a source tree."""
    wheel, sdist = base.release.wheel, base.release.sdist
    if base.release.source:
        raise UsageError(f"{base.release} is a source tree too. Give --binaries a wheel.")
    separator = "." if "+" in wheel.version else "+"
    named = source._replace(name=wheel.name, version=f"{wheel.version}{separator}{source.version}")
    return Release(wheel, sdist or _built_from(base, source), named)


def _built_from(base: Spec, source: Pin) -> Pin:
    """Pin the sources of a wheel that came with no sdist.

    They are the index's sdist, or else the commit or tag that the wheel's version names.
    """
    wheel = base.release.wheel
    version, engine = Version(wheel.version), engine_named(wheel.name)
    if not commit_of(version) and engine and engine.uses_sdist:
        with suppress(InputError):
            if sdist := find_release(wheel.name, version.public, base.target, base.indexes).sdist:
                return sdist
    name, upstream = revision_of(version), engine.repository if engine and engine.serves else ""
    errors = []
    for repository in dict.fromkeys(filter(None, (repository_of(source), upstream))):
        try:
            found = pin_at(origins()["git"], f"{repository}@{name}")
            return found._replace(name=wheel.name, version=wheel.version)
        except InputError as error:
            errors.append(error)
    raise InputError(
        f"{wheel.file} has no sdist, so only the repository can show which native sources it "
        f"was compiled from, at {name}. Fetch or push that there.\n{errors[0]}"
    )
