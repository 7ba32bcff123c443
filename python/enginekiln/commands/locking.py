"""Writes a lane's locks, and keeps those of all its CPUs on one release."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.commands.checking import patched_requirements
from enginekiln.engines import find_engine
from enginekiln.lanes.lane import Lane, Release, later_locks, later_path
from enginekiln.lanes.pinning import pin_lane
from enginekiln.lanes.releases import Spec, find_release
from enginekiln.lanes.target import Target
from enginekiln.patches.series import read_series_if_any


def pin(path: Path, spec: Spec, target: Target, spec_for: Callable[[Target], Spec]) -> list[Lane]:
    """The target's lock, and then those that must move with it. `path` is the lane's first."""
    later, first = later_locks(path), _readable(path)
    earlier = {lock.cpu: lock for lock in (*map(_readable, later.values()), first) if lock}
    series = read_series_if_any(next(iter(earlier.values())).patches) if earlier else []
    needs, release = patched_requirements(spec, series), _release_for(spec, target)

    def follow(old: Lane, first: Lane | None) -> Lane:
        if str(old.release) == str(release):
            return old
        return moved(old, lambda own: _release_for(spec_for(own), own), needs, first)

    own = earlier.pop(target.cpu, None)
    writes: transaction.Writes = {}
    if first and first.cpu != target.cpu:
        first = follow(earlier[first.cpu], None)
        lock = pin_lane(later_path(path, target.cpu), release, target, own, needs, first)
    else:
        first = lock = pin_lane(path, release, target, own, needs)
        # It takes the place of a first lock that is damaged or gone.
        writes = {later[target.cpu]: None} if target.cpu in later else {}
    others = [first if cpu == first.cpu else follow(old, first) for cpu, old in earlier.items()]
    locks = [lock, *(other for other in others if other != earlier[other.cpu])]
    transaction.write_all({**{lock.path: lock.render() for lock in locks}, **writes})
    return locks


def moved(
    old: Lane, release_for: Callable[[Target], Release], needs: Sequence[str], first: Lane | None
) -> Lane:
    """A lock that follows another of its lane to a new release."""
    say(f"Locking the runtime for {old.cpu} too")
    try:
        return pin_lane(old.path, release_for(old.target), old.target, old, needs, first)
    except InputError as error:
        raise InputError(
            f"{error}\nThe locks of a lane are all for one release, so none has changed. "
            f"To go on without {old.cpu}, remove {old.path}."
        ) from None


def _readable(path: Path) -> Lane | None:
    """What the user chose outlasts a new lock, but a damaged one does not stand in its way."""
    with suppress(InputError, FileNotFoundError):
        return Lane.read(path)
    return None


def _release_for(spec: Spec, target: Target) -> Release:
    wheel = spec.release.wheel
    if spec.target.cpu == target.cpu:
        return spec.release
    if not spec.lane:
        raise InputError(f"{wheel.file} does not install on {target.cpu}.")
    return find_release(find_engine(wheel.name), wheel.version, target)
