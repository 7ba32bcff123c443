"""Works out the arguments and variables with which a service starts the engine's server."""

import json
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Server
from enginekiln.importer.compose.services import Service
from enginekiln.importer.dockerfiles.instructions import outcomes
from enginekiln.importer.dockerfiles.instructions.running import execute
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.unknown_effect import Unknown
from enginekiln.importer.scripts.container import RECORDER
from enginekiln.importer.scripts.running import quoted
from enginekiln.importer.scripts.trace import Access
from enginekiln.importer.shell import SHELLS

_PYTHON = re.compile(r"python[\d.]*")
_SHELLS_OWN = re.compile(r"PWD|OLDPWD|SHLVL|_|ENGINEKILN_\w+")


class Launch(NamedTuple):
    arguments: list[str]  # For the server or, if there is one, for the entry point.
    variables: Mapping[str, str]
    entrypoint: tuple[str, ...] = ()  # A script that must run at each start.
    accesses: Sequence[Access] = ()  # What a script that has become patches has read.


def _commands(server: Server) -> list[tuple[str, ...]]:
    return [server.command, *server.other_commands]


def server_arguments(server: Server, words: Sequence[str]) -> list[str] | None:
    """Return the arguments of a command that starts the server, or None for another command."""
    program = _PYTHON.sub("python3", posixpath.basename(words[0])) if words else ""
    plain = [program, *(word for at, word in enumerate(words[1:]) if at or word != "-u")]
    starts = (start for start in _commands(server) if tuple(plain[: len(start)]) == start)
    return next((plain[len(start) :] for start in starts), None)


def _entrypoint(state: StageState, server: Server, service: Service) -> list[str]:
    """Return the service's entry point, or else its image's."""
    if service.entrypoint is not None:
        return service.entrypoint
    lane, files = state.build.draft.spec.lane, state.base.files
    if lane and (declared := lane.image().entrypoint) is not None:
        return list(declared)
    if files:
        return list((files.image.config.get("config") or {}).get("Entrypoint") or ())
    first = posixpath.basename(next(iter(service.command or ()), "-"))
    is_program = first in (*SHELLS, state.engine.package) or _PYTHON.fullmatch(first)
    if is_program or first.endswith(".sh") or (server.runs_commands and first[:1] != "-"):
        return []
    return [*server.command[:1]] if first in server.command[1:2] else [*server.command]


def launch_of(state: StageState, entry: Entry, service: Service) -> Launch:
    """Return how the service starts the server. A script is run up to that point."""
    server = state.engine.server
    assert server
    entrypoint, command = _entrypoint(state, server, service), service.command
    if command is None and service.entrypoint is None and (lane := state.build.draft.spec.lane):
        command = list(lane.image().command or ())
    words = [*entrypoint, *(command or ())]
    if (arguments := server_arguments(server, words)) is not None:
        return Launch(arguments, service.environment)
    if not words:
        raise InputError("the service has no command. Give it the one that starts the server.")
    state.variables.values |= service.environment
    state.variables.declare(service.unset, {}, {})
    sandbox = state.rootfs.open(state.build.confinement(False))
    sandbox.add_recorders(_commands(server))
    step = execute(state, entry, ["/bin/sh", "-c"], f"{RECORDER} && {shlex.join(words)}", {})
    if step.unknowns:
        places, what = filter(None, [state.base.checkout]), step.unknowns[0].what
        if not (step.changes or step.code.installs or step.code.could_change(*places)):
            # The script only chooses arguments and variables, which it can do where it is started.
            entry.leave(f"it {what}, so it stays an entry point, which only the image runs")
            if entrypoint and command and entrypoint[-1] != "-c":
                return Launch(command, service.environment, tuple(entrypoint))
            return Launch([], service.environment, tuple(words))
        if not state.build.options.force or step.result.logged("network"):
            advice = step.unknowns[0].advice or "To take what it does without that, add --force"
            raise outcomes.refusal([Unknown(what, advice)], step.result)
        entry.leave(f"check the recipe's arguments and variables, as it {what}")
    (_, before), *calls = (json.loads(line[5:]) for line in step.result.log if line[:5] == "call ")
    arguments = server_arguments(server, calls[0][0]) if len(calls) == 1 else None
    if arguments is None:
        raise InputError(
            f"its command does not start {state.engine.name}'s server once. Name a service that "
            f"does. {quoted(step.result)}"
        )
    outcomes.judge_edits(state, entry, step.result, step.changes)
    outcomes.describe(state, entry, step.result)
    variables = _exported(service.environment, before, calls[0][1])
    return Launch(arguments, variables, accesses=step.result.accesses)


def _exported(
    given: Mapping[str, str], before: Mapping[str, str], after: Mapping[str, str]
) -> dict[str, str]:
    """Apply to the `given` variables what a script did between `before` and `after`."""
    variables = {name: text for name, text in given.items() if name in after or name not in before}
    for name, text in after.items():
        if text != before.get(name) and not _SHELLS_OWN.fullmatch(name):
            # A search path starts with the sandbox's own folders.
            is_extended = name.endswith("PATH") and before.get(name)
            own = given.get(name, f"${name}")
            variables[name] = text.replace(before[name], own) if is_extended else text
    return variables
