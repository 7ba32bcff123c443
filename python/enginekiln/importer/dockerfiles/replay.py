"""Replays the instructions of one build stage in order, and records what becomes of each."""

import re

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.engines import ENGINES
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.chroot import joined
from enginekiln.importer.dockerfiles.instructions.copying import account_for, replay_copy
from enginekiln.importer.dockerfiles.instructions.running import replay_run
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.importer.dockerfiles.parsing import LineError, version_in
from enginekiln.importer.dockerfiles.report import Entry, without_logins

FOLLOWED = "the lines below follow it"
# Variables that matter only while an image is built.
_FOR_THE_BUILD = re.compile(r"DEBIAN_FRONTEND|(PIP|UV|CCACHE|CMAKE)_\w+")
# Instructions that set how a container starts, and what the user must do in their place.
_AT_LAUNCH = {
    "CMD": "give these arguments when you start the image",
    "ENTRYPOINT": "the image starts the engine's server; `docker run --entrypoint` starts another",
    "EXPOSE": "publish the port with `docker run -p`",
    "HEALTHCHECK": "give it as `docker run --health-cmd`",
    "ONBUILD": "it is for builds that start from this image",
    "STOPSIGNAL": "give it as `docker run --stop-signal`",
    "USER": "give it as `docker run --user`",
    "VOLUME": "mount it with `docker run -v`",
}


def replay(state: StageState) -> StageState:
    """Replay a stage, after the stages that it is built on, and return its final state."""
    for step in (step for stage in state.stage.chain for step in (stage.start, *stage.steps)):
        entry = state.entries[step.start_line] = Entry(step)
        try:
            _replay_one(state, entry)
        except LineError:
            raise
        except InputError as error:
            raise state.build.dockerfile.error(step, without_logins(str(error))) from None
    for line, paths in state.outside.items() if state.recorder else ():
        account_for(state, state.entries[line], paths)
    return state


def _replay_one(state: StageState, entry: Entry) -> None:
    """Replay one instruction, or explain why it is not replayed."""
    name = entry.step.name
    if entry.line in state.build.options.skipped:
        entry.leave("as --skip asks")
    elif name == "FROM":
        _explain_from(state, entry)
    elif name == "RUN":
        replay_run(state, entry)
    elif name in ("COPY", "ADD"):
        replay_copy(state, entry)
    elif name == "ONBUILD" and entry.step not in state.stage.steps:
        raise InputError("a later stage would run this. Move the instruction to that stage.")
    elif name in _AT_LAUNCH:
        entry.leave(_AT_LAUNCH[name])
    elif name in ("LABEL", "MAINTAINER"):
        entry.explain("it only describes the image")
    elif name == "ENV":
        names = state.variables.assign(entry.step.args)
        if lasting := [name for name in names if not _FOR_THE_BUILD.fullmatch(name)]:
            entry.leave(f"set {listing(lasting)} with `docker run -e`, if the server needs it")
        else:
            entry.explain("it is for the build's own tools")
    else:
        _apply_setting(state, entry)


def _apply_setting(state: StageState, entry: Entry) -> None:
    """Apply an ARG, WORKDIR or SHELL, which only affect later instructions."""
    step, dockerfile = entry.step, state.build.dockerfile
    entry.explain(FOLLOWED)
    if step.name == "ARG":
        state.variables.declare(step.args, dockerfile.arguments, dockerfile.outer.values)
    elif step.name == "WORKDIR":
        state.folder = joined(state.folder, state.variables.path(step.args[0]))
        state.rootfs.make_folder(state.folder)
    elif step.json:
        state.shell = step.args
    else:
        raise InputError('write it like SHELL ["/bin/bash", "-c"].')


def _explain_from(state: StageState, entry: Entry) -> None:
    """Explain a FROM, and refuse an image with another engine or release than SPEC."""
    image, engine, source = state.stage.image, state.engine, state.build.draft.source
    if entry.step is not state.stage.chain[0].start:
        entry.explain("it goes on from an earlier stage")
        return
    is_literal = image in ("", entry.step.args[0])
    entry.explain(f"{source} stands for {'that image' if is_literal else image}")
    other = None
    if state.build.has_spec(image) is False:
        other = f"{engine.name} {version_in(image, engine.package)}"
    elif engine.serves and engine.package not in image:
        other = next((e.name for e in ENGINES.values() if e.serves and e.package in image), None)
    if other and state.recorder:
        if not state.build.options.force:
            raise InputError(
                f"it starts from {other}, and SPEC is {source}, on which its edits may do "
                "something else. Import it on its own release, then upgrade. Or add --force."
            )
        where = f"{state.build.dockerfile.path}:{entry.line}"
        warn(f"{where} starts from {other}, and SPEC is {source}. Read each patch with care")
        entry.explain(f"that image has {other}")
