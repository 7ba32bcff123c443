"""From a Dockerfile to patches and a lock, which are written together or not at all."""

import hashlib
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import say, warn
from enginekiln.base.text import encode
from enginekiln.base.transaction import Writes, write_all
from enginekiln.importer.dockerfiles.context import open_context
from enginekiln.importer.dockerfiles.draft import Draft
from enginekiln.importer.dockerfiles.recipe import Recipe
from enginekiln.importer.dockerfiles.recording import Recorder
from enginekiln.importer.dockerfiles.replay import FOLLOWED, replay
from enginekiln.importer.dockerfiles.report import Entry, without_logins
from enginekiln.importer.dockerfiles.steps.installs import Installs
from enginekiln.importer.dockerfiles.steps.state import Build, Settings, State
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import companion_folders, read_series_if_any
from enginekiln.pipeline.locking import SpecFor


class Destination(NamedTuple):
    spec: Spec
    named: list[str]  # The SPEC and its options, as the user wrote them.
    folder: Path
    spec_for: SpecFor | None  # Given if the lane's lock is ours to change.
    resumed: bool  # Whether an interrupted change to these files was just finished.


class Imported(NamedTuple):
    entries: list[Entry]
    patches: list[Path]
    locks: list[Path]
    command: str | None = None  # What locks its packages, if this import could not.


def import_dockerfile(path: Path, to: Destination, settings: Settings) -> Imported:
    recipe = Recipe(path, settings.arguments, to.spec.target.cpu)
    target, context = recipe.target(settings.target), open_context(recipe, settings.context)
    steps = {step.start_line for step in recipe.instructions if step.name in ("RUN", "COPY", "ADD")}
    if wrong := set(settings.skipped) - steps:
        raise UsageError(
            f"no RUN, COPY or ADD of {path} starts in line {min(wrong)}. Check --skip."
        )
    for name in recipe.unused_arguments:
        warn(f"{path} has no ARG {name}")
    state = repr((recipe.text, target.name, sorted(settings.arguments.items())))
    origin = f"{path.name} ({hashlib.sha256(encode(state)).hexdigest()[:16]})"
    if earlier := _imported_from(origin, to.folder):
        if to.resumed:
            return Imported([], earlier, [])
        names = ", ".join(map(str, earlier))
        raise InputError(f"{path} is imported already, as {names}. To do it anew, remove those.")
    with ExitStack() as opened:
        scratch = opened.enter_context(tempfile.TemporaryDirectory(prefix="enginekiln-import-"))
        draft = Draft(to.spec, to.folder, to.spec_for, opened)
        build = Build(recipe, context, draft, settings, Path(scratch), replay)
        main = replay(State(build, target, recorder := Recorder(draft, origin)))
        recorder.warn_of_stale_copies()
        locks = _lock_writes(recipe, draft, main.installs)
        # The lock's folder leads, so that Bazel's copy of a series can tell a half-made change.
        writes = locks | draft.patch_writes()
    entries = _entries(build, main)
    command = None if draft.has_lock else _pin_command(to, main.installs, entries)
    write_all(writes)
    patches = [patch for entry in entries for patch in entry.patches]
    if not (patches or main.installs.wishes):
        warn(f"{path} changes nothing in {to.spec.release} or in its runtime")
    return Imported(entries, patches, [path for path in locks if locks[path]], command)


def _imported_from(origin: str, folder: Path) -> list[Path]:
    return [
        inner / patch.name
        for inner in (folder, *companion_folders(folder).values())
        for patch in read_series_if_any(inner)
        if origin in patch.diff.header
    ]


def _lock_writes(recipe: Recipe, draft: Draft, installs: Installs) -> Writes:
    writes: Writes = {}
    lines = sorted({installs.lines[name] for name in installs.wishes})
    where = f"{recipe.path}:{','.join(map(str, lines))}"
    if draft.has_lock and installs.wishes:
        say("Locking the runtime")
        try:
            installs.remove_from(draft.locks(installs.wishes)[0][0])
            writes = draft.locks(installs.wishes)[1]
        except InputError as error:
            raise InputError(
                f"{where}: its packages cannot be locked. Change the one at fault, or leave its "
                f"line out with --skip.\n{error}"
            ) from None
    try:
        draft.check_companions(installs.wishes)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return writes


def _entries(build: Build, main: State) -> list[Entry]:
    """One for each instruction of the file."""
    found: dict[int, Entry] = {}
    for side in build.sides.values():
        name = side.stage.name
        for line, entry in side.entries.items():
            if (line in side.edits or entry.packages) and not side.is_taken:
                entry.leave(f"it changes packages in the stage {name}, and none is copied from it")
            entry.packages, entry.remarks = {}, [f"of the stage {name}, only what is copied counts"]
            found[line] = entry
    found |= main.entries
    first = build.recipe.stages[0].start.start_line
    for step in (step for step in build.recipe.instructions if step.start_line not in found):
        is_outer = step.start_line < first
        why = FOLLOWED if is_outer else "the target does not use this stage"
        found[step.start_line] = Entry(step, remarks=[why])
    return [found[line] for line in sorted(found)]


def _pin_command(to: Destination, installs: Installs, entries: list[Entry]) -> str | None:
    for entry in (entry for entry in entries if entry.packages):
        entry.leave(f"lock {', '.join(entry.packages)} with the command below")
        entry.packages = {}
    lane = to.spec.lane.name if to.spec.lane else None
    words = ["enginekiln", "pin", lane or "mine", lane or to.named[0], *to.named[1:]]
    for name, wish in installs.wishes.items():
        words += ["--with", wish] if wish else ["--remove", name]
    return without_logins(shlex.join(words)) if installs.wishes else None
