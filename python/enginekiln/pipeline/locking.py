"""Resolves and writes a lane's locks: one for each CPU, all with the same release."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import note, say
from enginekiln.fetch.origins import origin_of
from enginekiln.lanes.lane import Lane, Release, all_locks, later_locks, later_path
from enginekiln.lanes.lock_changes import LockChange, lock_changes
from enginekiln.lanes.native_sources import changed_paths, with_companion_sources, with_sources
from enginekiln.lanes.overrides import OverrideEdits, format_overrides
from enginekiln.lanes.pinning import pin_lane
from enginekiln.lanes.releases import derived_folder, find_release
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import Target
from enginekiln.patches.series import Patch, read_series_if_any
from enginekiln.pipeline.checking import patched_requirements
from enginekiln.wheels.tags import python_for

SpecFor = Callable[[Target], Spec]


def pin(
    path: Path, spec: Spec, target: Target, spec_for: SpecFor, changes: OverrideEdits
) -> tuple[list[Lane], list[LockChange]]:
    """Lock a lane for the target, and lock its other CPUs again if they must change too.

    `path` is the lane's first lock, and `spec_for` finds the release for another target. Return
    the locks that were written, and what changed in them.
    """
    locks, writes = planned(path, spec, target, spec_for, changes)
    changed = changes_in(locks, spec.lane if spec.is_whole_lane else None)
    transaction.write_all(writes)
    report_changes(changed)
    for lock in (lock for lock in locks if lock.target.newer_glibc):
        note(f"{lock.path} has wheels that need glibc {lock.target.glibc} or later")
    for copied in (locks[0].release.source, locks[0].release.wheel):
        if copied and copied.origin != "path" and origin_of(copied).is_local:
            note(f"the lane has {copied.location} as it is now. After a change there, pin it again")
    return locks, changed


def changes_in(locks: Sequence[Lane], source: Lane | None = None) -> list[LockChange]:
    """Compare unwritten locks with their files or, for a new lane, with the one that it copies."""
    pairs = ((readable(new.path) or source, new) for new in locks)
    return [c for old, new in pairs if old and old.cpu == new.cpu for c in lock_changes(old, new)]


def report_changes(changes: Sequence[LockChange]) -> None:
    for change in changes:
        say(f"The lock for {change.cpu} {change}")


def planned(
    path: Path, spec: Spec, target: Target, spec_for: SpecFor, changes: OverrideEdits
) -> tuple[list[Lane], transaction.Writes]:
    """Return the locks that `pin` would change, and the files to write, without writing them."""
    later, first = later_locks(path), readable(path)
    earlier = {lock.cpu: lock for lock in (*map(readable, later.values()), first) if lock}
    series = read_series_if_any(next(iter(earlier.values())).patches) if earlier else []
    spec = with_sources(for_target(spec, target), changed_paths(series))
    needs = patched_requirements(spec, series)
    if unknown := set(changes.reset).difference(*(old.packages for old in earlier.values())):
        raise UsageError(f"the lane has no choice of its own for {min(unknown)}. Check the name.")

    def follow(old: Lane, first: Lane | None) -> Lane:
        is_same_release = str(old.release) == str(spec.release)
        if is_same_release and format_overrides(changes.over(old)) == old.packages:
            return old.with_sources_of(spec.release)
        return moved(old, spec_for, needs, first, changes).with_sources_of(spec.release)

    own = earlier.pop(target.cpu, None)
    writes: transaction.Writes = {}
    if first and first.cpu != target.cpu:
        first = follow(earlier[first.cpu], None)
        lock = pin_lane(later_path(path, target.cpu), spec, own, needs, first, changes)
    else:
        first = lock = pin_lane(path, spec, own, needs, None, changes)
        # If the first lock is damaged or gone, this CPU's lock moves into its place.
        writes = {later[target.cpu]: None} if target.cpu in later else {}
    others = [first if cpu == first.cpu else follow(old, first) for cpu, old in earlier.items()]
    lock, *others = with_companion_sources([lock, *others])
    locks = [lock, *(other for other in others if other != earlier[other.cpu])]
    return locks, {**{lock.path: lock.render() for lock in locks}, **writes}


def moved(
    old: Lane,
    spec_for: SpecFor,
    needs: Sequence[str],
    first: Lane | None,
    changes: OverrideEdits | None = None,
) -> Lane:
    """Lock another CPU of a lane again, so that it has the same release and overrides."""
    say(f"Locking the runtime for {old.cpu} too")
    try:
        spec = for_target(spec_for(old.target), old.target)
        return pin_lane(old.path, spec, old, needs, first, changes)
    except InputError as error:
        raise InputError(
            f"{error}\nThe locks of a lane are all for one release, so none has changed. "
            f"To go on without {old.cpu}, remove {old.path}."
        ) from None


def source_writes(lane: Lane, release: Release) -> transaction.Writes:
    """Return the locks to write so that a lane pins the sources that a `release` has gained."""
    locks = () if lane.with_sources_of(release) == lane else lane.locks()
    return {lock.path: lock.with_sources_of(release).render() for lock in locks}


def readable(path: Path) -> Lane | None:
    """Read a lock for the user's choices in it, or return None if it is missing or damaged."""
    with suppress(InputError, FileNotFoundError):
        return Lane.read(path)
    return None


def for_target(spec: Spec, target: Target) -> Spec:
    """Return the same release for another target, which may mean another wheel."""
    wheel = spec.release.wheel
    if spec.target.cpu == target.cpu and python_for(wheel.file, target.python) == target.python:
        return spec._replace(target=target)
    if not spec.lane or wheel.origin not in (None, "path"):
        raise InputError(f"{wheel.file} does not install on {target}. Name a wheel that does.")
    found = find_release(wheel.name, wheel.version, target, spec.indexes)
    release = spec.release._replace(wheel=found.wheel) if spec.release.source else found
    return spec._replace(release=release, target=target)


def lock_of(spec: Spec, patches: list[Patch]) -> Lane:
    """Return the lock of a release's runtime.

    It is that of the named lane, or of any lane with this release and no overrides. Otherwise a
    new one is resolved, and cached.
    """
    if spec.lane:
        return spec.lane
    needs, machine = patched_requirements(spec, patches), (spec.target.cpu, spec.target.python)
    for lane in () if needs else all_locks():
        is_same = lane.release.hashes == spec.release.hashes and (lane.cpu, lane.python) == machine
        if is_same and not lane.packages:
            return lane
    key = hashlib.sha256(repr((machine, needs, spec.indexes)).encode()).hexdigest()[:16]
    path = derived_folder(*spec.release.pins) / f"lock-{key}.json"

    def lock(out: Path) -> None:
        say(f"Locking the runtime of {spec.release}")
        out.write_bytes(pin_lane(path, spec, patched=needs).render())

    return Lane.read(cached(path, lock))
