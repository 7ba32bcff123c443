"""Replays COPY and ADD."""

import os
import posixpath
from collections.abc import Mapping

from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.chroot import Item
from enginekiln.importer.dockerfiles.instructions import transfers
from enginekiln.importer.dockerfiles.instructions.state import StageState, not_in_context
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.unknown_effect import UnknownEffectError, needs_network


def replay_copy(state: StageState, entry: Entry) -> None:
    """Replay a COPY or an ADD. One whose files we lack is refused if it could change a package."""
    build, rootfs = state.build, state.rootfs
    copy = transfers.read_copy(entry.step, state.variables, state.folder)
    other = build.other_stage(copy.origin, entry.line) if copy.origin else None
    destination = rootfs.resolve(copy.destination)
    is_inside = rootfs.installed_name(destination) is not None or bool(
        rootfs.other_site(destination)
    )
    if absent := copy.addresses or ([copy.origin] if copy.origin and not other else []):
        if is_inside or (copy.origin and rootfs.site.startswith(f"{destination}/lib/")):
            raise UnknownEffectError.of(needs_network(absent[0]))
        state.give_up(entry, f"it needs the network for {absent[0]}")
        if copy.origin or not copy.paths:
            return
    copied_from = other.rootfs if other else build.context
    try:
        items = transfers.items_of(copy, copied_from, rootfs, build.scratch)
    except transfers.MissingError as error:
        if not other:
            raise not_in_context(entry, error) from None
        what = f"takes {error}, which the stage {copy.origin} has only in a real build"
        if is_inside:
            raise UnknownEffectError(what) from None
        state.give_up(entry, f"it {what}")
        return
    one = copy.paths[0] if len(copy.paths) == 1 and "*" not in copy.paths[0] else ""
    title = posixpath.splitext(posixpath.basename(one.rstrip("/.") or copy.destination))[0]
    placed = [i._replace(path=destination + i.path.removeprefix(copy.destination)) for i in items]
    if other and other.unfinished:
        what = f"takes files of the stage {copy.origin}, and line {min(other.unfinished)} of that"
        if is_inside or any(rootfs.installed_name(item.path) for item in placed):
            raise UnknownEffectError(f"{what} needs a real build")
        state.give_up(entry, f"it {what} needs a real build")
        state.incomplete |= {item.path: entry.line for item in placed if not item.is_folder}
    if copy.flags.get("chown", ["0"])[-1].partition(":")[0] not in ("0", "root") and not is_inside:
        entry.leave("its files belong to root in the lane's image, unless you give them an `owner`")
    put(state, entry, placed, f"copy {title}", copy.mode, other)


def put(
    state: StageState,
    entry: Entry,
    items: list[Item],
    title: str,
    mode: int | None = None,
    other: StageState | None = None,
) -> None:
    """Write items into the image, and record a patch if any lands in a package.

    `other` is the stage that they come from, if any.
    """
    rootfs = state.rootfs
    for item in items:
        if site := rootfs.other_site(item.path):
            raise state.wrong_site(item.path, site)
    names = [rootfs.installed_name(item.path) for item in items]
    inside = {name: item for name, item in zip(names, items, strict=True) if name}
    if other and inside:
        _check_other_stage(state, entry, other, inside)
    state.install({name.partition("/")[0] for name in inside})
    for item, name in zip(items, names, strict=True):
        if not other:
            state.build.note_wheel(item)
        if name is None and transfers.is_huge(item):
            entry.leave(f"{item.path}, which is too large for a lane")
            continue
        if name is None:
            _note_outside(state, entry, item)
        rootfs.put(item, mode)
    # A folder may have replaced another in a mount, so it takes a whole comparison.
    only = () if any(item.is_folder for item in items) else inside
    state.record(entry, rootfs.changes(only) if inside else {}, title)
    if entry.line not in state.edits and inside:
        entry.explain("the files are the same already")


def _note_outside(state: StageState, entry: Entry, item: Item) -> None:
    """Remember a file or a new folder that is about to be put outside the packages."""
    if not (item.is_folder and os.path.exists(state.rootfs.at(item.path))):
        state.own_paths.add(item.path)
        state.outside[item.path] = entry


def _check_other_stage(
    state: StageState, entry: Entry, other: StageState, inside: Mapping[str, Item]
) -> None:
    """Refuse a copy of packages from another stage, unless we know that stage's real files.

    Here every stage has SPEC's engine, but the other stage's real image may have another.
    """
    site = other.rootfs.engine_copy.folder
    if not any(item.real.is_relative_to(site) for item in inside.values()):
        return
    if not other.has_engine:
        raise UnknownEffectError(f"takes installed files of the image {other.stage.image}")
    other.is_copied_from = True
    # A copy that includes the .dist-info folders takes the other installed packages too.
    if any(name.endswith(".dist-info") for name in inside):
        state.installs.adopt(other.installs, entry)
    elif other.installs.overrides:
        entry.leave(f"{listing(list(other.installs.overrides))}, of the stage {other.stage.name}")
