"""Holds the patches and the lock of an import in memory, until all of it has worked."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.transaction import Writes
from enginekiln.importer.draft_series import DraftSeries
from enginekiln.importer.paths import by_module, required_packages
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.lock_changes import LockChange
from enginekiln.lanes.overrides import OverrideEdits
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import companion_folders
from enginekiln.pipeline import locking
from enginekiln.pipeline.selection import companion_release

# By package: what `enginekiln pin --with` would take, or None to remove the package.
Overrides = Mapping[str, str | None]


class LockPlan(NamedTuple):
    lock: Lane  # The new lock for the target's CPU.
    writes: Writes  # That lock's file, and those of the lane's other CPUs.
    changes: list[LockChange]


class Draft:
    """The series of the engine and of each companion that an import touches."""

    def __init__(
        self, spec: Spec, folder: Path, spec_for: locking.SpecFor | None, opened: ExitStack
    ) -> None:
        """`spec_for` resolves SPEC again for a new lock. It is None if no lock may be changed."""
        self.spec, self._spec_for, self._opened = spec, spec_for, opened
        self.own = self._open(spec.release, folder)
        self.source = self.own.start.source
        self.series = {self.source.engine.name: self.own}
        self._plans: dict[str, LockPlan] = {}

    @property
    def has_lock(self) -> bool:
        return self._spec_for is not None

    def _open(self, release: Release, folder: Path) -> DraftSeries:
        source = self._opened.enter_context(open_release(release))
        return DraftSeries(release, source, folder, self.spec.target)

    def modules(self, overrides: Overrides) -> dict[str, str]:
        """Map the module of each other installed package to that package's name."""
        names = set(required_packages(self.source))
        names = {pin.name for pin in self.spec.lane.runtime} if self.spec.lane else names
        names = {*names, *overrides} - {self.source.engine.name}
        return by_module(name for name in names if overrides.get(name, True))

    def companion(self, name: str, overrides: Overrides) -> DraftSeries:
        """Open a companion's series, at the version that is installed after `overrides`."""
        if name not in self.series:
            if name in overrides and not self.has_lock:
                raise InputError(
                    f"it works on the {name} that an earlier line installs, and only a lane can "
                    "lock that. Make one with `enginekiln pin`, and give it as SPEC."
                )
            if self.has_lock and overrides:
                pin, _folder = self.plan(overrides).lock.companion(name)
                release = Release(pin)
            else:
                release = companion_release(self.spec, self.own.earlier, name)
            folder = companion_folders(self.own.folder).get(name, self.own.folder / name)
            self.series[name] = self._open(release, folder)
        return self.series[name]

    def plan(self, overrides: Overrides) -> LockPlan:
        """Resolve the lane's lock with these overrides, without writing it."""
        assert self.spec.lane
        assert self._spec_for
        if (key := repr(sorted(overrides.items()))) not in self._plans:
            added = [override for override in overrides.values() if override]
            removed = [name for name, override in overrides.items() if not override]
            changes = OverrideEdits.parse(added, removed, ())
            path, target = self.spec.lane.first_path, self.spec.target
            locks, writes = locking.planned(path, self.spec, target, self._spec_for, changes)
            self._plans[key] = LockPlan(locks[0], writes, locking.changes_in(locks))
        return self._plans[key]

    def check_companions(self, overrides: Overrides) -> None:
        """Refuse a patch for a companion whose version a later instruction changes."""
        for name, series in list(self.series.items())[1:]:
            if self.has_lock and overrides:
                is_moved = self.plan(overrides).lock.pin_of(name) != series.release.wheel
            else:
                is_moved = name in overrides
            if is_moved and series.added:
                raise InputError(
                    f"it patches {series.release}, and installs another. Lock that one first, "
                    "with `enginekiln pin LANE SPEC --with`, and give the lane as SPEC."
                )

    def patch_writes(self, force: bool) -> Writes:
        writes: Writes = {}
        for series in (series for series in self.series.values() if series.added):
            writes |= series.writes(force)
        # Write an empty series if the engine itself is unchanged, so that a build takes the folder.
        if not (self.own.earlier or self.own.added or (self.own.folder / "series").exists()):
            writes[self.own.folder / "series"] = b""
        return writes
