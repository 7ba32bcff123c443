"""Gathers the patches that a command works on: an engine's, and those of its companions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError, UsageError
from enginekiln.engines import package_name
from enginekiln.fetch.image_packages import chosen_package
from enginekiln.fetch.origins import image
from enginekiln.lanes.lane import Release
from enginekiln.lanes.native_sources import changed_paths, with_sources
from enginekiln.lanes.releases import pinned_companion
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import Patch, companion_folders, read_series, read_series_if_any
from enginekiln.pipeline.locking import lock_of


class Series(NamedTuple):
    """One package's patches, with the release that they apply to."""

    spec: Spec
    patches: list[Patch]
    prefix: str = ""  # Before its patches' names, for a companion: `flashinfer/`.

    @property
    def package(self) -> str:
        """The package's name."""
        return self.spec.release.wheel.name


def series_of(
    spec: Spec, patches: list[Patch], folder: Path | None, edited: Mapping[str, list[Patch]] = {}
) -> list[Series]:
    """Return the engine's series, and then one for each package with a subfolder in `folder`.

    `edited` has patches that take the place of a package's own. Those that a recipe leaves out are
    in none of the series.
    """
    found = [Series(spec, edited.get(spec.release.wheel.name, patches))]
    folders = companion_folders(folder) if folder else {}
    if spec.lane and spec.is_whole_lane:  # A companion has no folder until its first export.
        others = edited.keys() - {found[0].package, *folders}
        folders |= {name: spec.lane.companion(name).patches for name in sorted(others)}
    for name, inner in folders.items():
        companion = spec._replace(release=companion_release(spec, patches, name), patches=inner)
        own = edited[name] if name in edited else read_series(inner)
        if not (spec.lane and folder == spec.patches):  # A lane pins what its own series need.
            companion = with_sources(companion, changed_paths(own))
        found.append(Series(companion, own, f"{inner.name}/"))
    if not (spec.lane and spec.recipe and spec.recipe.without):
        return found
    # The recipe's names are for the whole lane, of which SPEC may be one package.
    whole = found
    if not spec.is_whole_lane:
        engine = spec._replace(release=spec.lane.release, recipe=None)
        whole = series_of(engine, read_series_if_any(spec.lane.patches), spec.lane.patches)
    dropped = set()
    for name, where in spec.recipe.without.items():
        try:
            dropped |= _meant_by(name, whole)
        except UsageError as error:
            raise InputError(f"{where}: {error}") from None
    return _drop(found, dropped)


def own_series(spec: Spec, patches: list[Patch], folder: Path | None) -> Series:
    """Return the series of SPEC's own package, less the patches that a recipe leaves out."""
    return series_of(spec, patches, folder if spec.recipe and spec.recipe.without else None)[0]


def companion_release(spec: Spec, patches: list[Patch], name: str) -> Release:
    """Find the release of another package that goes with the engine.

    It is the one in the engine's image, the one that the engine pins, or the one in its lock.
    """
    if not spec.lane and image.is_in_an_image(spec.release.wheel):
        files, engine = image.locate(spec.release.wheel)
        return Release(image.pin_in(files, chosen_package(files, f"{engine.site}/{name}", ())))
    pinned = not spec.lane and pinned_companion(spec.release, name, spec.target, spec.indexes)
    return pinned or lock_of(spec, patches).release_of(name)


def without(all_series: list[Series], names: Sequence[str]) -> list[Series]:
    """Leave patches out, as `--without` asks."""
    return _drop(all_series, {item for name in names for item in _meant_by(name, all_series)})


def only(all_series: list[Series], names: Sequence[str]) -> list[Series]:
    """Leave out every patch but the named ones."""
    everything = {(each.package, patch.name) for each in all_series for patch in each.patches}
    kept = {item for name in names for item in _meant_by(name, all_series, "keep")}
    return _drop(all_series, everything - kept)


def _meant_by(name: str, all_series: list[Series], aim: str = "leave out") -> set[tuple[str, str]]:
    """Find the package and file of a patch, whose name may lack its folder and its suffix."""
    folder, stem = Path(name).parent.name, Path(name).name
    found = [
        (series.package, patch.name)
        for series in all_series
        for patch in series.patches
        if stem in (patch.name, Path(patch.name).stem)
    ]
    if not found:
        known = " ".join(s.prefix + patch.name for s in all_series for patch in s.patches)
        raise UsageError(f"there is no patch {name} to {aim}. There are: {known or 'none'}")
    return {item for item in found if item[0] == package_name(folder)} or {found[0]}


def _drop(all_series: list[Series], dropped: set[tuple[str, str]]) -> list[Series]:
    return [
        each._replace(patches=[p for p in each.patches if (each.package, p.name) not in dropped])
        for each in all_series
    ]
