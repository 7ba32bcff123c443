"""Moves a lane to another release. Nothing of it changes until every series has been merged."""

from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.base.transaction import Writes, write_all
from enginekiln.lanes.lane import Lane, later_locks, later_path
from enginekiln.lanes.pinning import pin_lane
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series_writer import rewrite
from enginekiln.pipeline.checking import Verdict, patched_requirements
from enginekiln.pipeline.locking import SpecFor, for_target, moved
from enginekiln.workspace.editing import Part, exported, open_part, require_exportable
from enginekiln.workspace.parts import part_of, patched_parts


class Pending(NamedTuple):
    """An upgrade that has begun."""

    lane: Lane
    roots: dict[str, str]  # The new release's commit, for each part that moves.
    later: tuple[Lane, ...] = ()  # The locks for the lane's other CPUs.


def _pending_file(lane: Lane) -> Path:
    return lane.root / "worktrees" / f"{lane.name}.upgrade.json"


def _moving(lane: Lane, target: Lane) -> list[tuple[Part, Part]]:
    parts = patched_parts(lane)
    pairs = [(part, part_of(target, part.name.partition("/")[2])) for part in parts]
    return [(old, new) for old, new in pairs if old.release.hashes != new.release.hashes]


def pending_upgrade(lane: Lane) -> Pending | None:
    """None too if the user has given it up, by aborting a rebase or removing a work tree."""
    path = _pending_file(lane)
    if not path.exists():
        return None

    def build(fields: document.Fields) -> Pending:
        later = (
            Lane.from_fields(later_path(lane.path, cpu), lock)
            for cpu, lock in fields.get("later", {}).items()
        )
        return Pending(Lane.from_fields(lane.path, fields["lane"]), fields["roots"], tuple(later))

    pending = document.parse(path.read_bytes(), str(path), build)
    trees = {name: part_of(lane, name.partition("/")[2]).tree for name in pending.roots}
    if trees and all(
        tree.exists and tree.root == pending.roots[name] for name, tree in trees.items()
    ):
        return pending
    return None


def begin(lane: Lane, spec_for: SpecFor) -> Pending | None:
    """None if the lane is there already."""
    spec = for_target(spec_for(lane.target), lane.target)
    if (release := spec.release).wheel.name != lane.release.wheel.name:
        raise InputError(f"{lane.name} has {lane.release}. Make another lane for {release}.")
    if (pending := pending_upgrade(lane)) and pending.lane.release.hashes == release.hashes:
        return pending
    if release.hashes == lane.release.hashes:
        return None
    for part in patched_parts(lane):
        if part.has_unsaved_work:
            raise InputError(
                f"{part.tree.folder} holds work that is not exported. Run `enginekiln export "
                f"{part.name}`, or move that folder away."
            )
    say(f"Locking the runtime of {release}")
    needs = patched_requirements(Spec(lane.release, lane.target), part_of(lane).series)
    target = _pruning_as(lane, pin_lane(lane.path, spec, lane, needs))
    later = [_pruning_as(old, moved(old, spec_for, needs, target)) for old in lane.locks()[1:]]
    moving, roots = _moving(lane, target), {}
    for old, new in moving:
        say(f"Merging {old.patches} into {new.release}")
        open_part(old)
        with open_release(new.release) as source:
            roots[old.name] = old.tree.record(source, [])[0]
    for old, _ in moving:
        old.tree.start_moving()
        old.tree.rebase(old.tree.root, roots[old.name])
    return Pending(target, roots, tuple(later))


def _pruning_as(old: Lane, new: Lane) -> Lane:
    still_there = {pin.name for pin in new.runtime}.intersection(old.pruned)
    return new._replace(pruned=tuple(sorted({*new.pruned, *still_there})))


def finish(lane: Lane, pending: Pending, force: bool = False) -> list[Verdict]:
    """Only an upgrade that needs the user is kept. One that is interrupted starts again."""
    try:
        writes, verdicts = _merged(lane, pending, force)
    except InputError:
        later = {lock.cpu: lock.fields() for lock in pending.later}
        fields = {"lane": pending.lane.fields(), "roots": pending.roots, "later": later}
        writes = {_pending_file(lane): document.render(fields)}
        for name in pending.roots:
            tree = part_of(lane, name.partition("/")[2]).tree
            if sync := tree.sync:
                writes[tree.sync_file] = sync._replace(moving="").render()
        write_all(writes)
        raise
    # A lock that the user has removed since stays away.
    locks = [lock for lock in (pending.lane, *pending.later) if lock.path.exists()]
    write_all({**{lock.path: lock.render() for lock in locks}, **writes, _pending_file(lane): None})
    return verdicts


def _merged(lane: Lane, pending: Pending, force: bool) -> tuple[Writes, list[Verdict]]:
    moving = _moving(lane, pending.lane)
    locked = {lock.path for lock in pending.later}
    added = [path for path in later_locks(lane.path).values() if path not in locked]
    added += [old.patches for old, _ in moving if old.name not in pending.roots]
    if added:
        raise InputError(
            f"{added[0]} is newer than this upgrade. Move {_pending_file(lane).parent} "
            "away, and start again."
        )
    writes: Writes = {}
    verdicts = []
    for old, new in moving:
        require_exportable(old, force)
        files = exported(old, new.release)
        changes = rewrite(old.patches, files)
        prefix = old.name.partition("/")[2] + "/" if "/" in old.name else ""
        for name in dict.fromkeys([*(patch.name for patch in old.series), *files]):
            changed = "merged" if old.patches / name in changes else "applies"
            verdicts.append(Verdict(prefix + name, changed if name in files else "upstreamed"))
        writes |= changes | new.tree.in_sync_with(new.digest_of(files))
    return writes, verdicts
