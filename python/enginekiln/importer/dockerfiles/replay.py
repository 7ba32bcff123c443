"""Replays the instructions of one build stage in order, and records what becomes of each."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say, warn
from enginekiln.engines import ENGINES
from enginekiln.importer.dockerfiles.base_image import UNKNOWN_FOLDER, names_spec
from enginekiln.importer.dockerfiles.chroot import joined
from enginekiln.importer.dockerfiles.instructions.copying import replay_copy
from enginekiln.importer.dockerfiles.instructions.running import replay_run
from enginekiln.importer.dockerfiles.instructions.settings import SETTINGS, declare, replay_setting
from enginekiln.importer.dockerfiles.instructions.state import Findings, StageState, StartAgain
from enginekiln.importer.dockerfiles.parsing import version_in
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.unknown_effect import UnknownEffectError

FOLLOWED = "the lines below follow it"


def until_settled(attempt: Callable[[Path, Findings], StageState], scratch: Path) -> StageState:
    """Call `attempt` with a new folder, until it gets through without new findings."""
    findings = Findings()
    while True:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        try:
            return attempt(folder, findings)
        except StartAgain as reason:
            say(f"Starting again, with {reason}")
            shutil.rmtree(folder, ignore_errors=True)


def replay(state: StageState) -> StageState:
    """Replay a stage, after the stages that it is built on, and return its final state."""
    for step in (step for stage in state.stage.chain for step in (stage.start, *stage.steps)):
        entry = state.entries[step.start_line] = Entry(step)
        with state.build.dockerfile.blaming(step):
            try:
                _replay_one(state, entry)
            except UnknownEffectError as error:
                if state.is_target:
                    raise
                state.give_up(entry, str(error))  # It matters only if the target copies its result.
    return state


def _replay_one(state: StageState, entry: Entry) -> None:
    """Replay one instruction, or explain why it is not replayed."""
    name = entry.step.name
    if entry.line in state.build.options.skipped:
        entry.leave("as --skip asks")
    elif entry.step is state.stage.chain[0].start:
        explain_from(state, entry)
    elif name == "FROM":
        entry.explain("it goes on from an earlier stage")
    elif name == "RUN":
        replay_run(state, entry)
    elif name in ("COPY", "ADD"):
        replay_copy(state, entry)
    elif name in SETTINGS:
        replay_setting(state, entry)
    elif name != "ONBUILD":
        _apply_to_later_lines(state, entry)
    elif entry.step in state.stage.steps:
        entry.leave("it is for builds that start from this image")
    else:
        raise InputError("a later stage would run this. Move the instruction to that stage.")


def _apply_to_later_lines(state: StageState, entry: Entry) -> None:
    """Apply an ARG, WORKDIR or SHELL."""
    step, dockerfile = entry.step, state.build.dockerfile
    entry.explain(FOLLOWED)
    if step.name == "ARG":
        state.variables.declare(step.args, dockerfile.arguments, dockerfile.outer.values)
    elif step.name == "WORKDIR":
        state.folder = joined(state.folder, state.variables.expand(step.args[0]))
        state.rootfs.make_folder(state.folder)
        if state.folder.startswith(UNKNOWN_FOLDER):
            entry.leave("it is relative to the base image's working folder")
        else:
            declare(state, entry, {"workdir": state.folder})
    elif step.json:
        state.shell = step.args
    else:
        raise InputError('write it like SHELL ["/bin/bash", "-c"].')


def explain_from(state: StageState, entry: Entry) -> None:
    """Explain a FROM, and refuse an image with another engine or release than SPEC."""
    image, engine, source = state.stage.image, state.engine, state.build.draft.source
    is_literal = image in entry.step.original
    entry.explain(f"{source} stands for {'that image' if is_literal else image}")
    other = None
    if names_spec(image, state.build.draft.spec, engine) is False:
        other = f"{engine.name} {version_in(image, engine.package)}"
    elif engine.serves and engine.package not in image:
        other = next((e.name for e in ENGINES.values() if e.serves and e.package in image), None)
    if other and state.is_target:
        if not state.build.options.force:
            raise InputError(
                f"it starts from {other}, and SPEC is {source}, on which its edits may do "
                "something else. Import it on its own release, then upgrade. Or add --force."
            )
        where = f"{state.build.dockerfile.path}:{entry.line}"
        warn(f"{where} starts from {other}, and SPEC is {source}. Read each patch with care")
        entry.explain(f"that image has {other}")
