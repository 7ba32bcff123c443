"""Takes a stage's instructions in turn, and says what becomes of each."""

import re

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.engines import ENGINES
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.recipe import LineError, version_in
from enginekiln.importer.dockerfiles.report import Entry, without_logins
from enginekiln.importer.dockerfiles.steps.copying import account_for, take_copy
from enginekiln.importer.dockerfiles.steps.running import take_run
from enginekiln.importer.dockerfiles.steps.state import State
from enginekiln.importer.dockerfiles.volume import joined

FOLLOWED = "the lines below follow it"
_FOR_THE_BUILD = re.compile(r"DEBIAN_FRONTEND|(PIP|UV|CCACHE|CMAKE)_\w+")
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


def replay(state: State) -> State:
    for step in (step for stage in state.stage.chain for step in (stage.start, *stage.steps)):
        entry = state.entries[step.start_line] = Entry(step)
        try:
            _take(state, entry)
        except LineError:
            raise
        except InputError as error:
            raise state.build.recipe.error(step, without_logins(str(error))) from None
    for line, paths in state.outside.items() if state.recorder else ():
        account_for(state, state.entries[line], paths)
    return state


def _take(state: State, entry: Entry) -> None:
    name = entry.step.name
    if entry.line in state.build.settings.skipped:
        entry.leave("as --skip asks")
    elif name == "FROM":
        _start(state, entry)
    elif name == "RUN":
        take_run(state, entry)
    elif name in ("COPY", "ADD"):
        take_copy(state, entry)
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
        _follow(state, entry)


def _follow(state: State, entry: Entry) -> None:
    step, recipe = entry.step, state.build.recipe
    entry.explain(FOLLOWED)
    if step.name == "ARG":
        state.variables.declare(step.args, recipe.arguments, recipe.outer.values)
    elif step.name == "WORKDIR":
        state.folder = joined(state.folder, state.variables.path(step.args[0]))
        state.machine.make_folder(state.folder)
    elif step.json:
        state.shell = step.args
    else:
        raise InputError('write it like SHELL ["/bin/bash", "-c"].')


def _start(state: State, entry: Entry) -> None:
    image, engine, source = state.stage.image, state.engine, state.build.draft.source
    if entry.step is not state.stage.chain[0].start:
        entry.explain("it goes on from an earlier stage")
        return
    is_spelled_out = image in ("", entry.step.args[0])
    entry.explain(f"{source} stands for {'that image' if is_spelled_out else image}")
    other = None
    if state.build.has_spec(image) is False:
        other = f"{engine.name} {version_in(image, engine.package)}"
    elif engine.serves and engine.package not in image:
        other = next((e.name for e in ENGINES.values() if e.serves and e.package in image), None)
    if other and state.recorder:
        where = f"{state.build.recipe.path}:{entry.line}"
        warn(f"{where} starts from {other}, and SPEC is {source}. Read each patch with care")
        entry.explain(f"that image has {other}")
