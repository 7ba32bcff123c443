"""Imports a Dockerfile as patches and a lock, which are written together or not at all."""

import hashlib
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import host
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.private_files import is_secret_setting
from enginekiln.base.reporting import say, warn
from enginekiln.base.text import encode
from enginekiln.base.transaction import Writes, write_all
from enginekiln.importer.dockerfiles.context import find_context, open_context
from enginekiln.importer.dockerfiles.instructions.installs import Installs
from enginekiln.importer.dockerfiles.instructions.settings import settings_of
from enginekiln.importer.dockerfiles.instructions.state import BuildState, Findings, StageState
from enginekiln.importer.dockerfiles.parsing import SKIPPABLE, Dockerfile, without_logins
from enginekiln.importer.dockerfiles.recording import record
from enginekiln.importer.dockerfiles.replay import FOLLOWED, replay, until_settled
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.draft import Draft
from enginekiln.importer.options import ImportOptions
from enginekiln.lanes import system_packages
from enginekiln.lanes.image_writer import add_to_lane
from enginekiln.lanes.specs import Spec
from enginekiln.oci.image import architecture
from enginekiln.patches.series import companion_folders, read_series_if_any
from enginekiln.pipeline.locking import SpecFor, report_changes


class Destination(NamedTuple):
    """The base that a Dockerfile is imported on, and the folder of the series to add to."""

    spec: Spec
    folder: Path
    spec_for: SpecFor | None  # Resolves SPEC for a new lock. None if no lock may be changed.
    resumed: bool  # Whether an interrupted change to these files was just finished.


class Imported(NamedTuple):
    entries: list[Entry]
    patches: list[Path]
    locks: list[Path]
    command: str | None = None  # The command that locks its packages, if this import could not.
    recipe: Path | None = None


def import_dockerfile(path: Path, to: Destination, options: ImportOptions) -> Imported:
    """Replay a Dockerfile, write its patches, lock and image, and report on each instruction."""
    dockerfile = Dockerfile(path, options.build_args, to.spec.target.cpu)
    target, folder = dockerfile.target(options.target), find_context(dockerfile, options.context)
    dockerfile.real_import = _real_import(dockerfile, folder, to, options)
    skippable = (step for step in dockerfile.instructions if step.name in SKIPPABLE)
    if wrong := sorted(set(options.skipped) - {step.start_line for step in skippable}):
        raise UsageError(f"no RUN, COPY or ADD of {path} starts in line {wrong[0]}. Check --skip.")
    for name in dockerfile.unused_arguments:
        warn(f"{path} has no ARG {name}")
    identity = repr((dockerfile.text, target.name, sorted(options.build_args.items())))
    origin = f"{path.name} ({hashlib.sha256(encode(identity)).hexdigest()[:16]})"
    if earlier := _imported_from(origin, to.folder):
        if to.resumed:
            return Imported([], earlier, [])
        names = ", ".join(map(str, earlier))
        raise InputError(f"{path} is imported already, as {names}. To do it anew, remove those.")
    with ExitStack() as opened:
        scratch = opened.enter_context(tempfile.TemporaryDirectory(prefix="enginekiln-import-"))
        draft = Draft(to.spec, to.folder, to.spec_for, opened)
        context = open_context(dockerfile, folder)

        def attempt(scratch: Path, findings: Findings) -> StageState:
            build = BuildState(dockerfile, context, draft, options, scratch, findings, replay)
            return replay(StageState(build, target))

        main = until_settled(attempt, Path(scratch))
        record(main, origin)
        locks = lock_writes(dockerfile, draft, main.installs)
        image = _image_writes(main)
        # Locks come first, so that Bazel's copy of a series can detect a half-made change.
        writes = locks | draft.patch_writes(options.force) | image
    entries = _entries(main.build, main)
    command = None if draft.has_lock else _pin_command(main, entries)
    write_all(writes)
    report_changes(draft.plan(main.installs.overrides).changes if locks else [])
    patches = [patch for entry in entries for patch in entry.patches]
    if not (patches or main.installs.overrides or image):
        warn(f"{path} changes nothing in {to.spec.release} or in its runtime")
    return Imported(entries, patches, [path for path in locks if locks[path]], command)


def _real_import(
    dockerfile: Dockerfile, context: Path, to: Destination, options: ImportOptions
) -> list[str]:
    """Return the commands that build the Dockerfile's image, and import that."""
    build = ["docker", "build", "-t", "patched", "-f", str(dockerfile.path)]
    if to.spec.target.cpu != host.cpu():
        build += ["--platform", f"linux/{architecture(to.spec.target.cpu)}"]
    build += ["--target", options.target] if options.target else []
    for name, value in options.build_args.items():
        # With a name alone, Docker takes the value from the user's own variable.
        build += ["--build-arg", name if is_secret_setting(name, value) else f"{name}={value}"]
    lane = to.spec.lane.name if to.spec.lane and to.spec_for else "mine"
    pin = [] if to.spec_for else [["enginekiln", "pin", lane, *options.spec_words]]
    commands = [[*build, str(context)], *pin, ["enginekiln", "import", lane, "oci:patched"]]
    return list(map(shlex.join, commands))


def _image_writes(main: StageState) -> Writes:
    """Add the Dockerfile's settings and other files to the lane's image, if SPEC is a lane."""
    settings, draft = settings_of(main), main.build.draft
    if (lane := draft.spec.lane) and draft.has_lock:
        writes, earlier = add_to_lane(lane, settings), lane.image().packages
        for lock in lane.locks() if {*settings.packages} - {*earlier} else ():
            say(f"Locking the system's packages for {lock.cpu}")
            wanted = [*earlier, *settings.packages]
            writes |= system_packages.lock_writes(lane.root, lane.name, wanted, lock.cpu)
        return writes
    for entry in (entry for entry in main.entries.values() if entry.declared):
        entry.leave(f"only a lane's image can have {', '.join(entry.declared)}")
        entry.declared = []
    return {}


def _imported_from(origin: str, folder: Path) -> list[Path]:
    """List the patches of the series and its companions whose header names `origin`."""
    return [
        inner / patch.name
        for inner in (folder, *companion_folders(folder).values())
        for patch in read_series_if_any(inner)
        if origin in patch.diff.header
    ]


def lock_writes(dockerfile: Dockerfile, draft: Draft, installs: Installs) -> Writes:
    """Resolve the lock with the packages that the Dockerfile installs or removes."""
    writes: Writes = {}
    lines = sorted({installs.lines[name] for name in installs.overrides})
    where = f"{dockerfile.path}:{','.join(map(str, lines))}"
    if draft.has_lock and installs.overrides:
        say("Locking the runtime")
        try:
            installs.remove_from(draft.plan(installs.overrides).lock)
            writes = draft.plan(installs.overrides).writes
        except InputError as error:
            raise InputError(
                f"{where}: its packages cannot be locked. Change the one at fault, or leave its "
                f"line out with --skip.\n{error}"
            ) from None
    try:
        draft.check_companions(installs.overrides)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return writes


def _entries(build: BuildState, main: StageState) -> list[Entry]:
    """Collect one entry for each instruction, including those of the other stages."""
    found: dict[int, Entry] = {}
    for other in build.other_stages.values():
        name = other.stage.name
        for line, entry in other.entries.items():
            if (line in other.edits or entry.packages) and not other.is_copied_from:
                entry.leave(f"it changes packages in the stage {name}, and none is copied from it")
            entry.packages, entry.declared = {}, []
            entry.remarks = [f"of the stage {name}, only what is copied counts"]
            found[line] = entry
    for entry in (entry for entry in main.entries.values() if not entry.reason):
        entry.explain("it leaves nothing in the image but temporary files")
    found |= main.entries
    first = build.dockerfile.stages[0].start.start_line
    for step in (step for step in build.dockerfile.instructions if step.start_line not in found):
        is_outer = step.start_line < first
        why = FOLLOWED if is_outer else "the target does not use this stage"
        found[step.start_line] = Entry(step, remarks=[why])
    return [found[line] for line in sorted(found)]


def _pin_command(main: StageState, entries: list[Entry]) -> str | None:
    """Return the `enginekiln pin` command for the packages, and refer their entries to it."""
    for entry in (entry for entry in entries if entry.packages):
        entry.leave(f"lock {', '.join(entry.packages)} with the command below")
        entry.packages = {}
    lane, (spec, *spec_options) = main.build.draft.spec.lane, main.build.options.spec_words
    words = ["enginekiln", "pin", *([lane.name] * 2 if lane else ["mine", spec]), *spec_options]
    for name, override in main.installs.overrides.items():
        words += ["--with", override] if override else ["--remove", name]
    return without_logins(shlex.join(words)) if main.installs.overrides else None
