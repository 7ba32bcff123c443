"""Changes a lane's lock, so that it has the packages that an image's steps installed."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.private_files import secret_in_file
from enginekiln.base.reporting import note, say
from enginekiln.base.transaction import Writes
from enginekiln.fetch import store
from enginekiln.fetch.origins.image import pin_in
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.environment import Environment, Package
from enginekiln.importer.images.report import Report
from enginekiln.importer.images.runtime import is_same_release
from enginekiln.importer.storable import MAX_FILE_BYTES, has_private_name
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.lock_changes import LockChange
from enginekiln.lanes.overrides import Override, OverrideEdits
from enginekiln.lanes.releases import find_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.requirements import applies
from enginekiln.pipeline import locking
from enginekiln.wheels.archive import Archive

WHEELS = Path("third_party/wheels")


class NewLock(NamedTuple):
    lock: Lane
    writes: Writes  # The locks of all CPUs, and the wheels that the repository must hold.
    changes: list[LockChange]
    own_wheels: Collection[str]  # The packages that were copied out of the image.
    refusals: dict[str, str]  # For each package that cannot be locked, the reason.


class PackageImport:
    """Finds the fewest overrides with which the lock has the steps' packages."""

    def __init__(self, image: BuiltImage, spec: Spec, lanes_base: Environment | None) -> None:
        assert spec.lane
        self._image, self._spec, self._lane, self._base = image, spec, spec.lane, lanes_base
        self._packages = {
            name: package
            for name, package in image.environment.packages.items()
            if package is not image.engine and not package.is_the_systems
        }
        self._wheels: Writes = {}
        self._refusals: dict[str, str] = {}
        self._installed = {n for n, p in self._packages.items() if image.is_installed_by_a_step(p)}
        self._removed = image.removed_packages
        # A patch needs the version that the step edited.
        self._needed = self._installed | (set() if lanes_base else self._edited())

    def plan(self, spec_for: locking.SpecFor, report: Report) -> NewLock:
        """Resolve the lock, without writing it."""
        overrides = dict(self._first_overrides())
        # A removed package that only the user had asked for just loses its override.
        reset = tuple(name for name in sorted(self._removed) if self._lane.packages.get(name))
        locks, writes = [self._lane], Writes()
        if overrides or reset or self._has_other_versions():
            locks, writes = self._resolve(overrides, reset, spec_for)
        while more := dict(self._corrections(locks[0], overrides)):
            overrides |= more
            locks, writes = self._resolve(overrides, reset, spec_for)
        for name in sorted(self._installed - self._refusals.keys()):
            package = self._packages[name]
            report.of_layer(package.layer).packages.append(f"{name} {package.version}")
        own = [name for name, override in overrides.items() if isinstance(override, Pin)]
        changes = locking.changes_in(locks)
        return NewLock(locks[0], self._wheels | writes, changes, own, self._refusals)

    def _edited(self) -> set[str]:
        """Name the packages in which a step changed, added or deleted a file."""
        image, files = self._image, self._image.environment.files
        written = (f for f in files.values() if f.node.layer >= image.history.base_layers)
        edited = {file.owner for file in written if not image.is_bases(file.path)}
        for name, package in self._packages.items():
            gone = (f"{package.installed.site}/{n}" for n in package.recorded.keys() - files.keys())
            if not all(image.is_bases(path) for path in gone if not path.endswith(".pyc")):
                edited.add(name)
        return edited & self._packages.keys()

    def _has_other_versions(self) -> bool:
        """Say whether the image's base has other versions than the lock, which should follow it."""
        shared = (pin.name for pin in self._lane.runtime if pin.name in self._packages)
        return not (self._base or all(self._is_locked(name, self._lane) for name in shared))

    def _is_locked(self, name: str, lock: Lane) -> bool:
        pin = lock.pin_of(name)
        return bool(pin and is_same_release(pin.version, self._packages[name].version))

    def _requirements(self, names: Collection[str]) -> Iterator[tuple[str, bool]]:
        """Yield what these packages require, and whether the image meets that requirement."""
        for need in (need for name in names for need in self._packages[name].requirements):
            if applies(need, self._lane.python, self._lane.cpu):
                there = self._packages.get(name := canonical_name(need.name))
                yield name, bool(there and need.specifier.contains(there.version, prereleases=True))

    def _first_overrides(self) -> Iterator[tuple[str, Override]]:
        """Override what the steps asked for, and leave its requirements to the resolver."""
        required = list(self._requirements(self._installed))
        # As after `pip install --no-deps`. The resolver would otherwise move these.
        unmet = {name for name, is_met in required if not is_met and name in self._packages}
        for name in sorted(self._needed | unmet):
            is_direct = name in self._installed and self._packages[name].record.direct_url
            if not (self._base or is_direct or name in unmet) and self._is_locked(name, self._lane):
                continue
            override = self._override(name)
            is_only_edited = name not in self._installed and self._lane.pin_of(name)
            is_required = (name, True) in required or is_only_edited
            is_implied = is_required and not (self._base or name in unmet)
            if override and (isinstance(override, Pin) or not is_implied):
                yield name, override

    def _corrections(self, lock: Lane, given: Collection[str]) -> Iterator[tuple[str, Override]]:
        """Override each package for which the resolver chose otherwise than the image has it."""
        required = {name for name, _ in self._requirements(self._packages)}
        for name in sorted({*self._packages, *(pin.name for pin in lock.runtime)} - {*given}):
            if name not in self._packages:
                is_new = name in required and not self._lane.pin_of(name)
                if is_new or name in self._removed:
                    yield name, None
            elif not self._is_locked(name, lock):
                was_locked = self._is_locked(name, self._lane) and not self._base
                if (was_locked or name in self._needed) and (override := self._override(name)):
                    yield name, override

    def _resolve(
        self, overrides: dict[str, Override], reset: tuple[str, ...], spec_for: locking.SpecFor
    ) -> tuple[list[Lane], Writes]:
        say("Locking the runtime")
        preferred = {name: each.version.partition("+")[0] for name, each in self._packages.items()}
        edits = OverrideEdits(overrides, reset, preferred)
        try:
            return locking.planned(
                self._lane.first_path, self._spec, self._spec.target, spec_for, edits
            )
        except InputError as error:
            name = self._image.files.image.name
            raise InputError(f"the packages of {name} cannot be locked.\n{error}") from None

    def _override(self, name: str) -> Override:
        """Take a package from the index if that has it, or else out of the image."""
        package = self._packages[name]
        versions = dict.fromkeys([package.version, package.version.partition("+")[0]])
        for version in () if package.record.direct_url else versions:
            with suppress(InputError):
                find_release(name, version, self._spec.target, self._spec.indexes)
                return f"{name}=={version}"
        try:
            return self._own_wheel(package)
        except InputError as error:
            self._refusals[name] = str(error)
            return None

    def _own_wheel(self, package: Package) -> Pin:
        files, installed = self._image.files, package.installed
        pin = pin_in(files, installed)
        with Archive(stored := store.fetch(pin)) as wheel:
            is_small = stored.stat().st_size <= MAX_FILE_BYTES
            tops = {name.partition("/")[0].partition(".")[0] for name in wheel.names}
            wanted = files.text(f"{installed.dist_info}/top_level.txt").split()
            if package.record.checkout and (lost := sorted({*wanted} - tops)):
                raise InputError(f"its editable install also has {lost[0]}. Install it without -e.")
            for name in wheel.names:
                is_added = name not in package.recorded and has_private_name(name)
                if is_added or (is_small and secret_in_file(f"/{name}", bytes(wheel.read(name)))):
                    raise InputError(f"its file {name} may be a secret. Install it without that.")
        if not is_small:
            note(f"no index has {pin.file}, so builds take it from the image, which you must keep")
            return pin
        path = self._lane.root / WHEELS / self._lane.name / pin.file
        self._wheels[path] = stored.read_bytes()
        return pin._replace(origin="path", location=str(path.absolute()))
