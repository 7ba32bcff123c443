"""Replays a RUN instruction in the sandbox, with its heredocs and its mounts."""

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
from enginekiln.importer.dockerfiles.chroot import joined
from enginekiln.importer.dockerfiles.instructions import commands, outcomes, transfers
from enginekiln.importer.dockerfiles.instructions.state import StageState, not_in_context
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.scripts import output
from enginekiln.importer.scripts.container import Result
from enginekiln.importer.scripts.engine_copy import entries
from enginekiln.importer.scripts.layouts import RUN_FOLDER, EnginePlace, absolute_paths
from enginekiln.importer.scripts.running import FOLLOWS_LINKS, quoted
from enginekiln.patches.patching import write_file

_HEREDOC = f"{RUN_FOLDER}/heredoc"


def replay_run(state: StageState, entry: Entry) -> None:
    """Run the command, judge its result, and record its patches and its packages."""
    step, rootfs, draft = entry.step, state.rootfs, state.build.draft
    mounts = _mounts(state, entry)
    script = " ".join(step.args) if step.json else commands.script_of(step)
    words = step.args if step.json else [*state.shell, script]
    if commands.is_one_heredoc(step) and script.startswith("#!"):
        own = Path(tempfile.mkdtemp(dir=state.build.scratch), "heredoc")
        write_file(own, File(encode(script), executable=True))
        words, mounts = [_HEREDOC], mounts | {_HEREDOC: own}
    command = _prepare(state, script, mounts)
    say(f"Running line {entry.line}")
    limits = state.build.options.limits
    confinement = state.build.confinement(bool(FOLLOWS_LINKS.search(command.text)))
    values = state.variables.values
    run = partial(rootfs.run, words, values, state.folder, mounts, confinement, limits)
    result, changes = run(), rootfs.changes()
    if missed := _missed_companions(state, result):
        if changes or result.written:
            raise InputError(
                f"it works on {missed[0]} too, which its text does not show. Give that a RUN of "
                f"its own. {quoted(result)}"
            )
        state.install(missed)
        result, changes = run(), rootfs.changes()
    state.installs.read(result, rootfs, entry)
    outcomes.judge(state, entry, command, result, changes)
    for name in state.installs.reinstalled & draft.series.keys():
        if state.recorder and draft.series[name].added:
            raise InputError(
                f"it installs or removes {name}, which undoes the earlier lines' changes to it. "
                "Move it above them, or leave those out with --skip."
            )
    for folder in result.logged("venv"):
        rootfs.move_to(EnginePlace(f"{folder}/lib/python{draft.spec.target.python}/site-packages"))
        entry.explain(f"{folder} is taken to be the engine's environment")
    stems = [posixpath.splitext(posixpath.basename(path))[0] for path in command.files]
    state.record(entry, changes, stems[0] if stems else "")
    if changes or entry.packages:
        state.carried[entry.line] = "\n".join([command.text, *command.files])
    outcomes.describe(state, entry, command, result, bool(changes))


def _missed_companions(state: StageState, result: Result) -> list[str]:
    """List the companions in which the step could not open a file, as they were only stubs."""
    found = set(re.findall(r"-packages/(\w+)/", output.missed(result.output)))
    modules = state.modules.items()
    return [m for m, name in modules if m in found and not state.rootfs.has(name)]


def _prepare(state: StageState, script: str, mounts: Mapping[str, Path]) -> commands.Command:
    """Read the step's code, and put the engine and its companions where it looks for them."""
    rootfs = state.rootfs
    files = {
        joined(top, name): real / name
        for top, real in {"/": rootfs.real("/"), **mounts}.items()
        for name, status in entries(real).items()
        if stat.S_ISREG(status.st_mode)
    } | {top: real for top, real in mounts.items() if real.is_file()}
    if rootfs.installed_name(state.folder) is not None or rootfs.is_checkout(state.folder):
        script = f"{state.folder}/\n{script}"
    command = commands.read_command(script, state.variables.values, files, state.engine)
    mounted = tuple(f"{target}/" for target in mounts)
    paths = [path for path in absolute_paths(command.text) if not f"{path}/".startswith(mounted)]
    # A step that clones the engine means the clone's files, so do not mount SPEC in its place.
    clone = rf"\bclone\b.*/{state.engine.package}(\.git)?(?![\w./-])"
    if any(re.search(clone, text) for text in (command.text, *state.unfetched.values())):
        paths = [path for path in paths if re.search("-packages|/bin/", path)]
    rootfs.expect(paths)
    state.install(command.packages_among(state.modules))
    return command


def _mounts(state: StageState, entry: Entry) -> dict[str, Path]:
    """Prepare a host folder for each --mount, and return them by their targets."""
    mounts, build = {}, state.build
    for fields in transfers.read_mounts(entry.step, state.variables):
        if (target := joined(state.folder, fields["target"])) == "/":
            raise InputError("it mounts over /. Give the mount a folder of its own.")
        mounts[target], origin = Path(tempfile.mkdtemp(dir=build.scratch)), fields.get("from")
        other = build.other_stage(origin, entry.line) if origin else None
        if other and other.unfinished:
            reason = f"what it takes from {origin}, whose line {min(other.unfinished)} was not done"
            state.give_up(entry, reason, other.failed_downloads)
        if origin and not other:
            state.give_up(entry, f"it needs the network for {origin}", origin)
        elif fields["type"] == "bind":
            folder, path = other.rootfs if other else build.context, fields.get("source", "/")
            try:
                mounts[target] = transfers.snapshot(folder, path, build.scratch)
            except transfers.MissingError:
                if not other:
                    raise not_in_context(entry, path) from None
                state.give_up(entry, f"the stage {origin} has no {path} without its image")
            for item in () if other else folder.walk(path):
                build.note_wheel(item)
    return mounts
