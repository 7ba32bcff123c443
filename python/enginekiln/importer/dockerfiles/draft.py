"""The patches and the lock of an import, held in memory until all of it has worked."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.transaction import Writes
from enginekiln.engines import ENGINES, package_name
from enginekiln.engines.source import SourceTree
from enginekiln.importer.paths import required_packages
from enginekiln.importer.workflow import patch_text, prove
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.overrides import OverrideEdits
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import Target
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.series import Patch, companion_folders, read_series_if_any
from enginekiln.patches.series_writer import new_name, rewrite
from enginekiln.pipeline import locking
from enginekiln.pipeline.selection import companion_release

Wishes = Mapping[str, str | None]


class Series:
    """One package's."""

    def __init__(self, release: Release, source: SourceTree, folder: Path, target: Target) -> None:
        self.release, self.folder, self._target = release, folder, target
        self.earlier = read_series_if_any(folder)
        self.start, self.tree = PatchedTree(source), PatchedTree(source)
        for patch in self.earlier:
            self.start.apply(patch)
        self.tree.changes.update(self.start.changes)
        self.added: dict[Patch, bytes] = {}

    def add(self, after: Files, title: str, header: str) -> Path:
        taken = {*(path.name for path in self.folder.glob("*")), *(p.name for p in self.added)}
        data = patch_text(self.tree, after, header)
        patch = Patch(new_name(title, taken), "this step", read_diff(data, "this step"))
        prove(self.tree, self._target, [*self.earlier, *self.added, patch], after)
        self.added[patch] = data
        return self.folder / patch.name

    def writes(self) -> Writes:
        # An editor or git takes no lock.
        if read_series_if_any(self.folder) != self.earlier:
            raise InputError(f"{self.folder} changed while this command ran. Run it again.")
        files = {patch.name: (self.folder / patch.name).read_bytes() for patch in self.earlier}
        return rewrite(self.folder, files | {p.name: data for p, data in self.added.items()})


class Draft:
    def __init__(
        self, spec: Spec, folder: Path, spec_for: locking.SpecFor | None, opened: ExitStack
    ) -> None:
        """`spec_for` is given if the lane's lock is ours to change."""
        self.spec, self._spec_for, self._opened = spec, spec_for, opened
        self.own = self._open(spec.release, folder)
        self.source = self.own.start.source
        self.series = {self.source.engine.name: self.own}
        self._plans: dict[str, tuple[list[Lane], Writes]] = {}

    @property
    def has_lock(self) -> bool:
        return self._spec_for is not None

    def _open(self, release: Release, folder: Path) -> Series:
        source = self._opened.enter_context(open_release(release))
        return Series(release, source, folder, self.spec.target)

    def modules(self, wishes: Wishes) -> dict[str, str]:
        """The other packages that are installed, by their modules' names."""
        names = {package_name(module) for module in required_packages(self.source)}
        names = {pin.name for pin in self.spec.lane.runtime} if self.spec.lane else names
        return {
            ENGINES[name].package if name in ENGINES else name.replace("-", "_"): name
            for name in sorted({*names, *wishes} - {self.source.engine.name})
            if wishes.get(name, "kept")
        }

    def companion(self, name: str, wishes: Wishes) -> Series:
        if name not in self.series:
            if name in wishes and not self.has_lock:
                raise InputError(
                    f"it works on the {name} that an earlier line installs, and only a lane can "
                    "lock that. Make one with `enginekiln pin`, and give it as SPEC."
                )
            if self.has_lock and wishes:
                release = Release(self.locks(wishes)[0][0].companion(name)[0])
            else:
                release = companion_release(self.spec, self.own.earlier, name)
            folder = companion_folders(self.own.folder).get(name, self.own.folder / name)
            self.series[name] = self._open(release, folder)
        return self.series[name]

    def locks(self, wishes: Wishes) -> tuple[list[Lane], Writes]:
        assert self.spec.lane
        assert self._spec_for
        if (key := repr(sorted(wishes.items()))) not in self._plans:
            added = [wish for wish in wishes.values() if wish]
            changes = OverrideEdits.parse(added, [name for name in wishes if not wishes[name]], ())
            path, target = self.spec.lane.first_path, self.spec.target
            self._plans[key] = locking.planned(path, self.spec, target, self._spec_for, changes)
        return self._plans[key]

    def check_companions(self, wishes: Wishes) -> None:
        """A patch must not be stored for a version that the lock then leaves."""
        for name, series in list(self.series.items())[1:]:
            if self.has_lock and wishes:
                is_moved = self.locks(wishes)[0][0].pin_of(name) != series.release.wheel
            else:
                is_moved = name in wishes
            if is_moved and series.added:
                raise InputError(
                    f"it patches {series.release}, and installs another. Lock that one first, "
                    "with `enginekiln pin LANE SPEC --with`, and give the lane as SPEC."
                )

    def patch_writes(self) -> Writes:
        writes: Writes = {}
        for series in (series for series in self.series.values() if series.added):
            writes |= series.writes()
        # So that a build takes the folder, even if the Dockerfile only installs.
        if not (self.own.earlier or self.own.added or (self.own.folder / "series").exists()):
            writes[self.own.folder / "series"] = b""
        return writes
