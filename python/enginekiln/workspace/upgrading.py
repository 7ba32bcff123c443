"""Moves a lane to another release by rebasing each of its series in a git work tree.

The lane's files change only after every series has been merged. If a conflict needs the user, the
upgrade is saved as pending, and `enginekiln export` finishes it.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say, warn
from enginekiln.base.transaction import Writes, write_all
from enginekiln.lanes.lane import Lane, later_locks, later_path
from enginekiln.lanes.native_sources import with_companion_sources, with_sources
from enginekiln.lanes.newest import LATEST, NIGHTLY, newest_version
from enginekiln.lanes.pinning import pin_lane
from enginekiln.lanes.pull_requests import Refresh, provenance_of
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec, resolve
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.series import Patch, read_series_if_any
from enginekiln.patches.series_writer import rewrite
from enginekiln.pipeline.checking import (
    ExtensionReport,
    Verdict,
    list_extensions,
    patched_requirements,
    summary,
)
from enginekiln.pipeline.locking import SpecFor, for_target, moved
from enginekiln.workspace.editing import open_work_tree, patch_files, require_exportable
from enginekiln.workspace.lane_series import WORK_TREES, LaneSeries, locked_lane, patched_series
from enginekiln.workspace.pull_requests import SeriesUpdate


class PendingUpgrade(NamedTuple):
    """An upgrade whose locks are resolved and whose rebases have begun."""

    lane: Lane  # The lane as it will be.
    roots: dict[str, str]  # For each series that moves, the commit that holds the new release.
    other_locks: list[Lane]  # The new locks for the lane's other CPUs.


class Upgraded(NamedTuple):
    """What an upgrade did to each patch, and which extensions the new release can compile."""

    summary: str
    lane: Lane
    verdicts: Sequence[Verdict] = ()
    extensions: Sequence[ExtensionReport] = ()

    def fields(self) -> dict[str, object]:
        return {
            "release": str(self.lane.release),
            "patches": [verdict.fields() for verdict in self.verdicts],
            "extensions": [extension._asdict() for extension in self.extensions],
        }

    def __str__(self) -> str:
        counts = f" Of {summary(self.verdicts)}." if self.verdicts else ""
        return "\n".join(map(str, [*self.verdicts, *self.extensions, self.summary + counts]))


def upgrade(
    name: str,
    version: str | None,
    binaries: str | None,
    indexes: Sequence[str],
    refresh: Refresh | None = None,
) -> Upgraded:
    """Move the lane `name` to `version`: a number, `latest`, `nightly`, or any other base.

    With `refresh`, patches from pull requests are made again. With no `version`, that is all.
    """
    with locked_lane(name) as lane:
        indexes, state = indexes or lane.indexes, f"{lane.name} is at {lane.release} already"
        if version in (LATEST, NIGHTLY):
            version = str(newest_version(lane, version, indexes) or "")
            state += "" if version else ", and no release is newer"
        is_number = re.fullmatch(r"v?\d[\w.+!]*", version or "")
        base = f"{lane.release.wheel.name}=={version}" if is_number else version
        spec_for = partial(resolve, base or lane.name, binaries=binaries, indexes=indexes)
        if (base or refresh) and (pending := _begin(lane, spec_for, refresh)):
            return finish(lane, pending)
    return Upgraded(state + ". No pull request has changed" * bool(refresh) + ".", lane)


def _pending_file(lane: Lane) -> Path:
    return lane.root / WORK_TREES / f"{lane.name}.upgrade.json"


def _paired_series(lane: Lane, new_lane: Lane) -> list[tuple[LaneSeries, LaneSeries]]:
    """Pair each patched series with the same series of the new lane."""
    return [(old, LaneSeries.of(new_lane, old.name)) for old in patched_series(lane)]


def pending_upgrade(lane: Lane) -> PendingUpgrade | None:
    """Read the lane's saved upgrade. Aborting its rebase or removing a work tree cancels it."""

    def build(fields: document.Fields) -> PendingUpgrade:
        locks = fields.get("later", {}).items()
        others = [Lane.from_fields(later_path(lane.path, cpu), lock) for cpu, lock in locks]
        return PendingUpgrade(Lane.from_fields(lane.path, fields["lane"]), fields["roots"], others)

    if not (path := _pending_file(lane)).exists():
        return None
    pending = document.read(path, build)
    roots = {LaneSeries.of(lane, name).tree: root for name, root in pending.roots.items()}
    is_live = roots and all(tree.exists and tree.root == root for tree, root in roots.items())
    # A refresh keeps the root, so that alone does not show whether its rebase was aborted.
    is_live = is_live and any(tree.has_unexported_work for tree in roots)
    return pending if is_live else None


def _begin(lane: Lane, spec_for: SpecFor, refresh: Refresh | None) -> PendingUpgrade | None:
    """Lock the new release and rebase each series. Return None if nothing would change."""
    spec = for_target(spec_for(lane.target), lane.target)
    if (release := spec.release).wheel.name != lane.release.wheel.name:
        raise InputError(f"{lane.name} has {lane.release}. Make another lane for {release}.")
    if (pending := pending_upgrade(lane)) and pending.lane.release.has_base_of(release):
        _require_locked_with(pending.lane, set(spec.indexes) - set(lane.indexes))
        return pending
    if stays := release.has_base_of(lane.release):
        _require_locked_with(lane, set(spec.indexes))
        if not refresh:
            return None
    _require_exported(lane)
    own = SeriesUpdate.of(LaneSeries.of(lane), release, refresh)
    spec = spec._replace(release=lane.release) if stays else spec
    spec = with_sources(spec, own.paths, had_sources=bool(lane.release.sdist))
    locks = lane.locks() if stays else _new_locks(lane, spec, spec_for, own.kept)
    new_lane, *others = with_companion_sources([x.with_sources_of(spec.release) for x in locks])
    roots = _start_rebases(lane, new_lane, own, refresh)
    return PendingUpgrade(new_lane, roots, others) if roots or not stays else None


def _require_exported(lane: Lane) -> None:
    for series in patched_series(lane):
        if series.tree.has_unexported_work:
            raise InputError(
                f"{series.tree.folder} holds work that is not exported. Run `enginekiln export "
                f"{series.name}`, or move that folder away."
            )


def _start_rebases(
    lane: Lane, new_lane: Lane, own: SeriesUpdate, refresh: Refresh | None
) -> dict[str, str]:
    """Rebase each series whose release or pull requests change, and return the new root of each.

    All are prepared before the first one starts, so an error leaves no work tree half moved.
    """
    rebases, roots = [], {}
    for old, new in _paired_series(lane, new_lane):
        update = own if old.name == lane.name else SeriesUpdate.of(old, new.release, refresh)
        if old.release.hashes != new.release.hashes or update.revisions:
            say(f"Merging {old.folder} into {new.release}")
            open_work_tree(old)
            with open_release(new.release) as source:
                root = roots[old.name] = old.tree.write_commits(source, [])
                rebases.append((old.tree, root, update.picks(old, source, root)))
    for tree, root, picks in rebases:
        tree.begin_change()
        tree.rebase_onto(root, picks)
    return roots


def _new_locks(lane: Lane, spec: Spec, spec_for: SpecFor, patches: list[Patch]) -> list[Lane]:
    """Lock the new release for each of the lane's CPUs."""
    if spec.release.source:
        patched_requirements(spec, patches)  # Refuses a tree whose changes cannot be compiled.
    say(f"Locking the runtime of {spec.release}")
    needs = patched_requirements(Spec(lane.release, lane.target), patches) if patches else []
    first = _keep_pruned(lane, pin_lane(lane.path, spec, lane, needs))
    later = lane.locks()[1:]
    return [first, *(_keep_pruned(old, moved(old, spec_for, needs, first)) for old in later)]


def _require_locked_with(lock: Lane, indexes: set[str]) -> None:
    """Refuse an --index that comes too late, because the release's lock is made already."""
    if indexes - set(lock.indexes):
        raise InputError(
            f"{lock.release} is locked already, without that index. Leave --index out, and "
            f"afterwards run `enginekiln pin {lock.name} {lock.name} --index URL`."
        )


def _keep_pruned(old: Lane, new: Lane) -> Lane:
    """Keep pruning the packages that the old lock pruned, if the new lock still has them."""
    still_there = {pin.name for pin in new.runtime}.intersection(old.pruned)
    return new._replace(pruned=tuple(sorted({*new.pruned, *still_there})))


def finish(lane: Lane, pending: PendingUpgrade, force: bool = False) -> Upgraded:
    """Write the new locks and series. If the user must act first, save the upgrade and raise."""
    new_lane = pending.lane
    try:
        writes, verdicts = _export_rebased(lane, pending, force)
    except InputError:
        others = {lock.cpu: lock.fields() for lock in pending.other_locks}
        fields = {"lane": new_lane.fields(), "roots": pending.roots, "later": others}
        writes = {_pending_file(lane): document.render(fields)}
        for name in pending.roots:
            writes |= LaneSeries.of(lane, name).tree.state_with(moving="")
        write_all(writes)
        raise
    # Do not bring back a lock that the user has removed in the meantime.
    locks = [lock for lock in (new_lane, *pending.other_locks) if lock.path.exists()]
    write_all({**{lock.path: lock.render() for lock in locks}, **writes, _pending_file(lane): None})
    spec, extensions = Spec(new_lane.release, new_lane.target), []
    try:
        extensions = list_extensions(spec, read_series_if_any(new_lane.patches))
    except InputError as error:
        warn(f"a build that compiles will stop: {error}")
    verb = "stays" if new_lane.release.has_base_of(lane.release) else "is now"
    return Upgraded(f"{lane.name} {verb} at {new_lane.release}.", new_lane, verdicts, extensions)


def _export_rebased(
    lane: Lane, pending: PendingUpgrade, force: bool
) -> tuple[Writes, list[Verdict]]:
    """Work out the patch files that the rebased work trees give, and what became of each patch."""
    moving = [
        (old, new)
        for old, new in _paired_series(lane, pending.lane)
        if old.release.hashes != new.release.hashes or old.name in pending.roots
    ]
    locked = {lock.path for lock in pending.other_locks}
    added = [path for path in later_locks(lane.path).values() if path not in locked]
    added += [old.folder for old, _ in moving if old.name not in pending.roots]
    if added:
        trees = lane.root / WORK_TREES
        raise InputError(
            f"{added[0]} is newer than this upgrade. Move {trees} away, and start again."
        )
    writes: Writes = {}
    verdicts = []
    for old, new in moving:
        require_exportable(old, force)
        files = patch_files(old, new.release)
        changes = rewrite(old.folder, files)
        prefix = f"{old.name}/".partition("/")[2]  # `flashinfer-python/`, for a companion.
        earlier = {patch.name: patch for patch in old.patches}
        for name in dict.fromkeys([*earlier, *files]):
            status = "merged" if old.folder / name in changes else "applies"
            if name not in files:
                status = "upstreamed"
            elif name in earlier and _is_refreshed(earlier[name], files[name]):
                status = "refreshed"
            verdicts.append(Verdict(prefix + name, status))
        writes |= changes | new.tree.synced_state(new.digest_of(files))
    return writes, verdicts


def _is_refreshed(old: Patch, new: bytes) -> bool:
    """Say whether a patch's new file is from another revision of its pull request."""
    return provenance_of(old) != provenance_of(old._replace(diff=read_diff(new, old.source)))
