"""Replays COPY and ADD, and reports on the files that they put outside the engine."""

import posixpath
import re
from collections.abc import Mapping

from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.chroot import Item
from enginekiln.importer.dockerfiles.instructions import transfers
from enginekiln.importer.dockerfiles.instructions.state import StageState, not_in_context
from enginekiln.importer.dockerfiles.instructions.transfers import Copy
from enginekiln.importer.dockerfiles.report import Entry


def replay_copy(state: StageState, entry: Entry) -> None:
    """Replay a COPY or an ADD. One that needs the network is refused if it changes a package."""
    build, rootfs = state.build, state.rootfs
    copy = transfers.read_copy(entry.step, state.variables, state.folder)
    other = build.other_stage(copy.origin, entry.line) if copy.origin else None
    is_inside = rootfs.installed_name(rootfs.resolve(copy.destination)) is not None
    if absent := copy.addresses or ([copy.origin] if copy.origin and not other else []):
        if is_inside or (copy.origin and rootfs.package.startswith(f"{copy.destination}/lib/")):
            raise state.needs_network(entry, absent[0])
        fetch = f"{' '.join(absent)} -o {copy.destination}"
        state.give_up(entry, f"it needs the network for {absent[0]}", fetch)
        if copy.origin or not copy.paths:
            return
    copied_from = other.rootfs if other else build.context
    try:
        items = transfers.items_of(copy, copied_from, rootfs, build.scratch)
    except transfers.MissingError as error:
        if not other:
            raise not_in_context(entry, error) from None
        reason = f"the stage {copy.origin} has no {error} without its image and its downloads"
        if is_inside:
            raise state.needs_network(entry, reason) from None
        state.give_up(entry, reason, other.failed_downloads)
        return
    _put(state, entry, copy, other, items)


def _put(
    state: StageState, entry: Entry, copy: Copy, other: StageState | None, items: list[Item]
) -> None:
    """Write the items into the image, and record a patch if any lands in a package."""
    rootfs = state.rootfs
    start, given = rootfs.resolve(copy.destination), copy.destination
    names = [rootfs.installed_name(start + item.path.removeprefix(given)) for item in items]
    inside = {name: item for name, item in zip(names, items, strict=True) if name}
    if other and inside:
        _check_other_stage(state, entry, other, inside)
    elif other and other.unfinished:
        reason = f"line {min(other.unfinished)} of the stage {copy.origin} could not be done"
        state.give_up(entry, reason, other.failed_downloads)
    state.install({name.partition("/")[0] for name in inside})
    outside = state.outside.setdefault(entry.line, [])
    for item, name in zip(items, names, strict=True):
        if not other:
            state.build.note_wheel(item)
        if name is None and transfers.is_huge(item):
            entry.leave(f"{item.path}, which is too large to be part of a patch")
        else:
            rootfs.put(item, copy.mode)
            outside += [item.path] if name is None and not item.is_folder else []
    if inside:
        one = copy.paths[0] if len(copy.paths) == 1 and "*" not in copy.paths[0] else ""
        title = posixpath.basename(one.rstrip("/.") or copy.destination)
        state.record(entry, rootfs.changes(), f"copy {posixpath.splitext(title)[0]}")
        if not (entry.patches or entry.left or entry.remarks):
            entry.explain("the files are the same already")
    elif not outside and not entry.left:
        entry.explain("it copies no file")


def _check_other_stage(
    state: StageState, entry: Entry, other: StageState, inside: Mapping[str, Item]
) -> None:
    """Refuse a copy of packages from another stage, unless we know that stage's real files.

    Here every stage has SPEC's engine, but the other stage's real image may have another.
    """
    if other.unfinished:
        raise state.needs_network(entry, f"line {min(other.unfinished)} could not be done")
    site, image = other.rootfs.engine_copy.folder, other.stage.image
    if not any(item.real.is_relative_to(site) for item in inside.values()):
        return
    is_whole = f"{state.engine.package}/__init__.py" in inside
    has_spec = state.build.has_spec(image)
    if image != state.stage.image and not (is_whole if has_spec is None else has_spec):
        raise state.needs_network(entry, f"it takes files of the image {image}")
    other.is_copied_from = True
    # A copy that includes the .dist-info folders takes the other installed packages too.
    if any(name.endswith(".dist-info") for name in inside):
        state.installs.adopt(other.installs, entry)
    elif other.installs.overrides:
        entry.leave(f"{listing(list(other.installs.overrides))}, of the stage {other.stage.name}")


def account_for(state: StageState, entry: Entry, paths: list[str]) -> None:
    """Report what became of the files that an instruction wrote outside the engine.

    A file that is still there at the end, and that no patch has used, is left to the user.
    """
    assert state.recorder
    later = {line: text for line, text in state.carried.items() if line >= entry.line}
    words = {line: set(re.findall(r"[\w.+-]+", text)) for line, text in later.items()}
    staying, reasons = [], []
    for path in paths:
        real, name = state.rootfs.at(path), posixpath.basename(path)
        if users := [line for line in words if name in words[line] and line > entry.line]:
            reasons.append(f"line {users[0]} uses it")
        elif not real.is_file() or path.startswith(("/tmp/", "/var/tmp/")):
            reasons.append("its files are only there for the build")
        elif later and state.recorder.is_in_a_package(real):
            reasons.append("its files end up in a patch")
        else:
            staying.append(path)
    if staying:
        if entry.step.name != "RUN" and not later:
            _refuse_lookalikes(state, entry, staying)
        entry.leave(f"no wheel holds {listing(staying)}")
    elif not (entry.patches or entry.packages or entry.left):
        for reason in reasons:
            entry.explain(reason)


def _refuse_lookalikes(state: StageState, entry: Entry, paths: list[str]) -> None:
    """Refuse a copy to a path like the engine's, as the image may have a checkout there."""
    package = f"/{state.engine.package}/"
    if state.build.options.site or package not in f"/{entry.step.args[-1]}/":
        return
    for parent, found, rest in (path.rpartition(package) for path in paths):
        if found and package[1:] + rest in state.rootfs.engine_copy.paths:
            raise state.build.dockerfile.error(
                entry.step,
                f"{parent}{package}{rest} may be the engine's file. If the image has the engine "
                f"there, add --site {parent}. If not, add --skip {entry.line}.",
            )
