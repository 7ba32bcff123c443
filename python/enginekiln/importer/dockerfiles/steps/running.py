"""RUN, with its heredocs and mounts."""

import posixpath
import re
import stat
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.base.text import encode
from enginekiln.engines.source import File
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.steps import commands, outcomes, sources
from enginekiln.importer.dockerfiles.steps.state import State, not_in_context
from enginekiln.importer.dockerfiles.volume import joined
from enginekiln.importer.scripts import output
from enginekiln.importer.scripts.container import Result
from enginekiln.importer.scripts.expectations import OURS, Place, absolute_paths
from enginekiln.importer.scripts.running import FOLLOWS_LINKS, quoted
from enginekiln.importer.scripts.stage import entries

_HEREDOC = f"{OURS}/heredoc"


def take_run(state: State, entry: Entry) -> None:
    step, machine, draft = entry.step, state.machine, state.build.draft
    mounts = _mounts(state, entry)
    script = " ".join(step.args) if step.json else commands.script_of(step)
    words = step.args if step.json else [*state.shell, script]
    if commands.is_one_heredoc(step) and script.startswith("#!"):
        own = machine.write("heredoc", File(encode(script), executable=True))
        words, mounts = [_HEREDOC], mounts | {_HEREDOC: own}
    command = _prepare(state, script, mounts)
    say(f"Running line {entry.line}")
    limits = state.build.settings.limits
    confinement = state.build.confinement(bool(FOLLOWS_LINKS.search(command.text)))
    values = state.variables.values
    run = partial(machine.run, words, values, state.folder, mounts, confinement, limits)
    result, changes = run(), machine.changes()
    if missed := _missed_companions(state, result):
        if changes or result.written:
            raise InputError(
                f"it works on {missed[0]} too, which its text does not show. Give that a RUN of "
                f"its own. {quoted(result)}"
            )
        state.install(missed)
        result, changes = run(), machine.changes()
    state.installs.read(result, machine, entry)
    outcomes.judge(state, entry, command, result, changes)
    for name in state.installs.renewed & draft.series.keys():
        if state.recorder and draft.series[name].added:
            raise InputError(
                f"it installs or removes {name}, which undoes the earlier lines' changes to it. "
                "Move it above them, or leave those out with --skip."
            )
    for folder in result.logged("venv"):
        machine.move_to(Place(f"{folder}/lib/python{draft.spec.target.python}/site-packages"))
        entry.explain(f"{folder} is taken to be the engine's environment")
    stems = [posixpath.splitext(posixpath.basename(path))[0] for path in command.files]
    state.record(entry, changes, stems[0] if stems else "")
    if changes or entry.packages:
        state.carried[entry.line] = "\n".join([command.text, *command.files])
    outcomes.describe(state, entry, command, result, bool(changes))


def _missed_companions(state: State, result: Result) -> list[str]:
    """Those in which it could not open a file, as they had only a stand-in."""
    found = set(re.findall(r"-packages/(\w+)/", output.missed(result.outcome.output)))
    modules = state.modules.items()
    return [m for m, name in modules if m in found and not state.machine.has(name)]


def _prepare(state: State, script: str, mounts: Mapping[str, Path]) -> commands.Command:
    """Put the engine and its companions where the step looks for them."""
    machine = state.machine
    files = {
        joined(top, name): real / name
        for top, real in {"/": machine.real("/"), **mounts}.items()
        for name, status in entries(real).items()
        if stat.S_ISREG(status.st_mode)
    } | {top: real for top, real in mounts.items() if real.is_file()}
    if machine.installed_name(state.folder) is not None or machine.is_checkout(state.folder):
        script = f"{state.folder}/\n{script}"
    command = commands.read_command(script, state.variables.values, files, state.engine)
    mounted = tuple(f"{target}/" for target in mounts)
    paths = [path for path in absolute_paths(command.text) if not f"{path}/".startswith(mounted)]
    # Where a clone would be, the engine's files are not SPEC's.
    clone = rf"\bclone\b.*/{state.engine.package}(\.git)?(?![\w./-])"
    if any(re.search(clone, text) for text in (command.text, *state.unfetched.values())):
        paths = [path for path in paths if re.search("-packages|/bin/", path)]
    machine.expect(paths)
    state.install(command.packages_among(state.modules))
    return command


def _mounts(state: State, entry: Entry) -> dict[str, Path]:
    mounts, build = {}, state.build
    for fields in sources.read_mounts(entry.step, state.variables):
        if (target := joined(state.folder, fields["target"])) == "/":
            raise InputError("it mounts over /. Give the mount a folder of its own.")
        mounts[target], origin = Path(tempfile.mkdtemp(dir=build.scratch)), fields.get("from")
        side = build.side(origin, entry.step) if origin else None
        if side and side.unfinished:
            lack = f"what it takes from {origin}, whose line {min(side.unfinished)} was not done"
            state.give_up(entry, lack, "\n".join(side.unfetched.values()))
        if origin and not side:
            state.give_up(entry, f"it needs the network for {origin}", origin)
        elif fields["type"] == "bind":
            source, path = side.machine if side else build.context, fields.get("source", "/")
            try:
                mounts[target] = sources.snapshot(source, path, build.scratch)
            except sources.MissingError:
                if not side:
                    raise not_in_context(entry, path) from None
                state.give_up(entry, f"the stage {origin} has no {path} without its image")
            for _, real in () if side else source.walk(path):
                if real.suffix == ".whl" and not real.is_symlink():
                    build.wheels[real.name] = real
    return mounts
