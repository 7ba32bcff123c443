"""COPY and ADD, and what becomes of the files that land outside the engine."""

import posixpath
import re
from collections.abc import Mapping

from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.steps import sources
from enginekiln.importer.dockerfiles.steps.state import State, not_in_context
from enginekiln.importer.dockerfiles.volume import Item


def take_copy(state: State, entry: Entry) -> None:
    build, machine = state.build, state.machine
    copy = sources.read_copy(entry.step, state.variables, state.folder)
    side = build.side(copy.origin, entry.step) if copy.origin else None
    is_inside = machine.installed_name(machine.resolve(copy.destination)) is not None
    if absent := copy.addresses or ([copy.origin] if copy.origin and not side else []):
        if is_inside or (copy.origin and machine.package.startswith(f"{copy.destination}/lib/")):
            raise state.needs_network(entry, absent[0])
        fetch = f"{' '.join(absent)} -o {copy.destination}"
        state.give_up(entry, f"it needs the network for {absent[0]}", fetch)
        if copy.origin or not copy.sources:
            return
    source = side.machine if side else build.context
    try:
        items = sources.items_of(copy, source, machine, build.scratch)
    except sources.MissingError as error:
        if not side:
            raise not_in_context(entry, error) from None
        lack = f"the stage {copy.origin} has no {error} without its image and its downloads"
        if is_inside:
            raise state.needs_network(entry, lack) from None
        state.give_up(entry, lack, "\n".join(side.unfetched.values()))
        return
    _put(state, entry, copy, side, items)


def _put(
    state: State, entry: Entry, copy: sources.Copy, side: State | None, items: list[Item]
) -> None:
    machine = state.machine
    start, given = machine.resolve(copy.destination), copy.destination
    names = [machine.installed_name(start + item.path.removeprefix(given)) for item in items]
    inside = {name: item for name, item in zip(names, items, strict=True) if name}
    if side and inside:
        _check_donor(state, entry, side, inside)
    elif side and side.unfinished:
        lack = f"line {min(side.unfinished)} of the stage {copy.origin} could not be done"
        state.give_up(entry, lack, "\n".join(side.unfetched.values()))
    state.install({name.partition("/")[0] for name in inside})
    outside = state.outside.setdefault(entry.line, [])
    for item, name in zip(items, names, strict=True):
        if not side and item.real.suffix == ".whl" and not item.real.is_symlink():
            state.build.wheels[posixpath.basename(item.path)] = item.real
        if name is None and sources.is_huge(item):
            entry.leave(f"{item.path}, which is too large to be part of a patch")
        else:
            machine.put(item, copy.mode)
            outside += [item.path] if name is None and not item.is_folder else []
    if inside:
        one = copy.sources[0] if len(copy.sources) == 1 and "*" not in copy.sources[0] else ""
        title = posixpath.basename(one.rstrip("/.") or copy.destination)
        state.record(entry, machine.changes(), f"copy {posixpath.splitext(title)[0]}")
        if not (entry.patches or entry.left or entry.remarks):
            entry.explain("the files are the same already")
    elif not outside and not entry.left:
        entry.explain("it copies no file")


def _check_donor(state: State, entry: Entry, side: State, inside: Mapping[str, Item]) -> None:
    """The other stage has SPEC's files here, which its own image may not have."""
    if side.unfinished:
        raise state.needs_network(entry, f"line {min(side.unfinished)} could not be done")
    site, image = side.machine.stage.folder, side.stage.image
    if not any(item.real.is_relative_to(site) for item in inside.values()):
        return
    is_whole = f"{state.engine.package}/__init__.py" in inside
    has_spec = state.build.has_spec(image)
    if image != state.stage.image and not (is_whole if has_spec is None else has_spec):
        raise state.needs_network(entry, f"it takes files of the image {image}")
    side.is_taken = True
    # With the records of what is installed, it takes the other packages too.
    if any(name.endswith(".dist-info") for name in inside):
        state.installs.adopt(side.installs, entry)
    elif side.installs.wishes:
        entry.leave(f"{listing(list(side.installs.wishes))}, of the stage {side.stage.name}")


def account_for(state: State, entry: Entry, paths: list[str]) -> None:
    """Of the files that a line puts outside the engine, those that stay are the user's."""
    assert state.recorder
    later = {line: text for line, text in state.carried.items() if line >= entry.line}
    words = {line: set(re.findall(r"[\w.+-]+", text)) for line, text in later.items()}
    staying, reasons = [], []
    for path in paths:
        real, name = state.machine.at(path), posixpath.basename(path)
        if users := [line for line in words if name in words[line] and line > entry.line]:
            reasons.append(f"line {users[0]} uses it")
        elif not real.is_file() or path.startswith(("/tmp/", "/var/tmp/")):
            reasons.append("its files are only there for the build")
        elif later and state.recorder.has_taken(real):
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


def _refuse_lookalikes(state: State, entry: Entry, paths: list[str]) -> None:
    """An image may have the engine anywhere, as a checkout that is installed in place."""
    package = f"/{state.engine.package}/"
    if state.build.settings.site or package not in f"/{entry.step.args[-1]}/":
        return
    for holder, found, rest in (path.rpartition(package) for path in paths):
        if found and package[1:] + rest in state.machine.stage.paths:
            raise state.build.recipe.error(
                entry.step,
                f"{holder}{package}{rest} may be the engine's file. If the image has the engine "
                f"there, add --site {holder}. If not, add --skip {entry.line}.",
            )
