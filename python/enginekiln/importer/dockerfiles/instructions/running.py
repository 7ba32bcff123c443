"""Replays a RUN instruction in the sandbox, with its heredocs and its mounts."""

import re
import shlex
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.base.text import encode
from enginekiln.engines.source import File
from enginekiln.importer.dockerfiles.chroot import joined
from enginekiln.importer.dockerfiles.instructions import outcomes, separate_diffs, transfers
from enginekiln.importer.dockerfiles.instructions.code import Code
from enginekiln.importer.dockerfiles.instructions.state import StageState, not_in_context
from enginekiln.importer.dockerfiles.instructions.unknowns import missed_paths, unknowns_of
from enginekiln.importer.dockerfiles.parsing import Instruction, body
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.unknown_effect import Unknown
from enginekiln.importer.scripts.container import Result
from enginekiln.importer.scripts.engine_copy import entries
from enginekiln.importer.scripts.layouts import RUN_FOLDER
from enginekiln.importer.scripts.running import FOLLOWS_LINKS
from enginekiln.importer.scripts.trace import Use
from enginekiln.patches.patching import Files, write_file

_HEREDOC, _CHECKS = f"{RUN_FOLDER}/heredoc", f"{RUN_FOLDER}/checks"
# Marks, in both the log and the trace, the point from which a step only checks its work.
_MARK = f'echo checks >>"$ENGINEKILN_LOG" 2>{_CHECKS} && '


def replay_run(state: StageState, entry: Entry) -> None:
    """Replay a RUN in any of its forms: a shell command, a list of words, or heredocs."""
    step, mounts = entry.step, _mounts(state, entry)
    if step.json:
        _run(state, entry, ["/bin/sh", "-c"], shlex.join(step.args), mounts)
    elif _is_one_heredoc(step) and (text := body(step.heredocs[0])).startswith("#!"):
        own = Path(tempfile.mkdtemp(dir=state.build.scratch), "heredoc")
        write_file(own, File(encode(text), executable=True))
        _run(state, entry, ["/bin/sh", "-c"], _HEREDOC, mounts | {_HEREDOC: own})
    else:
        _run(state, entry, state.shell, _script_of(step), mounts)


def _is_one_heredoc(step: Instruction) -> bool:
    return len(step.heredocs) == 1 and bool(re.fullmatch(r"<<-? *\S+", step.args[0]))


def _script_of(step: Instruction) -> str:
    """Return the text that the shell gets, with any heredocs."""
    if _is_one_heredoc(step):
        return body(step.heredocs[0])
    return step.args[0] + "".join(f"\n{text.content}{text.name}" for text in step.heredocs)


class Step(NamedTuple):
    """Shell code that has run."""

    code: Code  # Less the checks at its end.
    result: Result  # Less what those checks did.
    changes: dict[str, Files]
    unknowns: list[Unknown]


def _run(
    state: StageState, entry: Entry, shell: list[str], script: str, mounts: Mapping[str, Path]
) -> None:
    step = execute(state, entry, shell, script, mounts)
    if step.unknowns:
        outcomes.judge_unknowns(state, entry, step.code, step.result, step.unknowns)
    if step.changes or not step.unknowns:
        outcomes.judge_edits(state, entry, step.result, step.changes)
    outcomes.describe(state, entry, step.result)


def execute(
    state: StageState, entry: Entry, shell: list[str], script: str, mounts: Mapping[str, Path]
) -> Step:
    """Run shell code, and record its changes and its packages. Refuse a plain failure."""
    rootfs, values, files = state.rootfs, state.variables.values, _files(state, mounts)
    inodes = {real.stat().st_ino: path for path, real in files.items()}
    whole = Code(script, values, files)
    work, checks = whole.scripts[0].split_off_end(whole.is_a_check)
    code = Code(work, values, files)
    say(f"Running line {entry.line}")
    state.prepare(entry, bool(FOLLOWS_LINKS.search(whole.text)))
    marked = work + _MARK + checks if checks else script
    result = rootfs.run([*shell, marked], values, state.folder, mounts)
    outcomes.require_an_end(state, entry, result)
    changes, before_checks = rootfs.changes(), _before_checks(state, result)
    _learn(state, entry, result, is_idle=bool(result.code or not changes))
    for each, part in ((code, before_checks), (whole, result)):
        each.add_files(a.path for a in part.accesses if _runs_or_applies(a.use, a.command))
    state.installs.read(result, rootfs, entry, bool(state.unfinished))
    state.check_reinstalls()
    title = separate_diffs.stem(next(iter(code.named), ""))
    for name, some in separate_diffs.parts_of(rootfs, result, (title, changes), inodes):
        state.record(entry, some, name)
    unknowns = unknowns_of(state, code, before_checks, mounts)
    if result.code and not unknowns:
        if before_checks is result or not (later := unknowns_of(state, whole, result, mounts)):
            raise outcomes.failure(state, entry, whole, result)
        entry.explain(f"its checks cannot run here, as it {later[0].what}")
    if before_checks is not result and (calls := result.logged("calls") + result.logged("network")):
        entry.leave(f"any files that {calls[0]} would download or write")
    return Step(code, before_checks, changes, unknowns)


def _files(state: StageState, mounts: Mapping[str, Path]) -> dict[str, Path]:
    """Map the plain files that a step sees outside the packages to their paths on the host."""
    return {
        joined(top, name): real / name
        for top, real in {"/": state.rootfs.real("/"), **mounts}.items()
        for name, status in entries(real).items()
        if stat.S_ISREG(status.st_mode) and ".git/" not in name
    } | {top: real for top, real in mounts.items() if real.is_file()}


def _runs_or_applies(use: Use, command: tuple[str, ...]) -> bool:
    """Say whether a file that is used in this way is code. One that is only copied is not."""
    is_interpreter = re.search(r"(sh|python[^/]*|patch|git)$", command[0] if command else "sh")
    return use is Use.RUN or (use is Use.READ and bool(is_interpreter))


def _before_checks(state: StageState, result: Result) -> Result:
    """Return what a step did before the checks at its end, which cannot change the image."""
    paths = [access.path for access in result.accesses]
    if _CHECKS not in paths or "checks" not in result.log:
        return result
    at = paths.index(_CHECKS)
    written = (a.path for a in result.accesses[at:] if a.use in (Use.WRITE, Use.APPEND))
    # A check may still write, by way of a module that it imports.
    if any(state.rootfs.installed_name(p) for p in written if "__pycache__" not in p):
        return result
    log = result.log[: result.log.index("checks")]
    return result._replace(code=0, log=log, accesses=result.accesses[:at])


def _learn(state: StageState, entry: Entry, result: Result, is_idle: bool) -> None:
    """Start the replay again if the step shows where the engine is, or needs another package."""
    rootfs, missed = state.rootfs, missed_paths(state, result.accesses)
    for folder in result.logged("venv"):
        state.find_engine_in(f"{folder}/lib/python{state.python}/site-packages")
    # A step that tries several places, and has found the engine in one, shows nothing.
    for path in missed if is_idle else ():
        if (site := rootfs.other_site(path)) and "*" not in site:
            state.find_engine_in(site)
        elif program := re.fullmatch(r"(/(?!usr|run|root/\.).*)/bin/(python3?|pip|activate)", path):
            state.find_engine_in(f"{program[1]}/lib/python{state.python}/site-packages")
    for path in result.written:
        if site := rootfs.other_site(path):
            raise state.wrong_site(path, site)
    names = filter(None, map(rootfs.installed_name, missed))
    state.need_companions(entry, {name.partition("/")[0] for name in names})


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
            state.give_up(entry, reason)
        if origin and not other:
            state.give_up(entry, f"it needs the network for {origin}")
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
