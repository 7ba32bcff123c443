"""Decides whether a RUN did here what it would do in its real image, and reports the rest."""

import re
from collections.abc import Mapping

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.instructions.code import Code
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.importer.dockerfiles.instructions.unknowns import OURS, missed_paths
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.unknown_effect import Unknown, UnknownEffectError
from enginekiln.importer.scripts import output
from enginekiln.importer.scripts.container import Result
from enginekiln.importer.scripts.layouts import RUN_FOLDER
from enginekiln.importer.scripts.running import quoted, reason_to_distrust
from enginekiln.importer.scripts.trace import Use
from enginekiln.lanes.system_packages import for_apt
from enginekiln.patches.patching import Files


def _last_words(entry: Entry, result: Result) -> str:
    """End a refusal with the way to leave its RUN out, and with the step's output."""
    skip = f"To go on without it, add --skip {entry.line}. " if entry.step.name == "RUN" else ""
    return skip + quoted(result)


def require_an_end(state: StageState, entry: Entry, result: Result) -> None:
    """Refuse a RUN that ran out of time, or that could not start."""
    skip = _last_words(entry, result)
    if result.code is None:
        seconds = state.build.options.limits.seconds
        raise InputError(f"it was stopped after {seconds} s. Raise --timeout. {skip}")
    if result.code and (result.output.startswith("bwrap: ") or not result.accesses):
        raise InputError(f"the sandbox cannot be set up for it, or cannot be traced. {skip}")


def refusal(unknowns: list[Unknown], result: Result) -> UnknownEffectError:
    return UnknownEffectError.of(unknowns[0], quoted(result) if result.output else "")


def judge_unknowns(
    state: StageState, entry: Entry, code: Code, result: Result, unknowns: list[Unknown]
) -> None:
    """Refuse a RUN that depends on something unknown, unless it only downloads other things."""
    is_inside = state.rootfs.installed_name(state.folder) is not None
    has_missed_installs = code.installs > sum(line.startswith("pip ") for line in result.log)
    if entry.line in state.edits or entry.packages:
        is_refused = not state.build.options.force or bool(result.logged("network"))
    else:
        could_change = is_inside or has_missed_installs or code.could_change(state.engine.package)
        is_refused = could_change or not unknowns[0].is_download
    if is_refused:
        raise refusal(unknowns, result)
    state.give_up(entry, f"it {unknowns[0].what}" + ", and stopped there" * bool(result.code))
    state.incomplete |= dict.fromkeys(result.written, entry.line)


def failure(state: StageState, entry: Entry, code: Code, result: Result) -> InputError:
    """Return the error for a RUN that would fail in its real image too."""
    own, text = tuple(f"{path}/" for path in state.own_paths), code.text
    missed = [p for p in missed_paths(state, result.accesses) if p.startswith(own) and p in text]
    advice = (
        f"It found no {missed[0]}. Give --context the folder that `docker build` gets"
        if missed
        else "Import it on the release that it was written for"
    )
    return InputError(
        f"it failed with status {result.code} on {state.build.draft.source}. {advice}. "
        + _last_words(entry, result)
    )


def judge_edits(
    state: StageState, entry: Entry, result: Result, changes: Mapping[str, Files]
) -> None:
    """Refuse edits that hold a value of the sandbox's, or that are only a part of those meant."""
    force = state.build.options.force
    for files in changes.values():
        if cause := reason_to_distrust(files, result, RUN_FOLDER, force=True):
            raise InputError(f"it {cause}.")
    if force or not (changes or result.failures):
        return
    written = [path for files in changes.values() for path in files if files[path]]
    # On the release that the image has, a script that skips an edit does the same in the image.
    evidence = result._replace(output="") if state.base.has_spec else result
    if signs := output.signs_of_a_partial_run(evidence, written):
        raise InputError(f"it {output.partial_run_error(signs)}. {_last_words(entry, result)}")


def describe(state: StageState, entry: Entry, result: Result) -> None:
    """Add to the entry what a RUN did beyond its patches, and warn of doubtful edits."""
    where, rootfs = f"{state.build.dockerfile.path}:{entry.line}", state.rootfs
    writes = [a.path for a in result.accesses if a.use in (Use.WRITE, Use.APPEND) and not a.error]
    if entry.line in state.edits:
        if output.report_doubts(where, result):
            entry.explain("it may have run only in part")
    elif any(re.search(r"\.pyi?$", rootfs.installed_name(path) or "") for path in writes):
        warn(f"{where} writes to a package, and changes nothing in {state.build.draft.source}")
        entry.explain("the files that it writes stay the same")
    _describe_system_packages(state, entry, result)
    if programs := result.logged("system"):
        entry.leave(f"it sets the system up with {listing(programs)}")
    repository = f"{state.base.repository(state.engine)}/.git/"
    ours = (repository, *(f"{folder}/" for folder in result.logged("venv")))
    # Only the trace shows a new folder. It may have been removed again.
    made = (path for path in map(rootfs.resolve, writes) if rootfs.installed_name(path) is None)
    folders = [path for path in made if rootfs.real(path).is_dir()]
    for path in (*result.written, *folders):
        if not (f"{path}/".startswith(ours) or OURS.match(path)):
            state.outside[path] = entry


def _describe_system_packages(state: StageState, entry: Entry, result: Result) -> None:
    """Declare the system packages that conda-forge has too, and leave the others to the user."""
    asked, dropped = result.logged("apt"), result.logged("drops")
    known, others = for_apt([name for name in asked if name not in dropped])
    if state.base.files:  # That image has another system, which conda's packages may not fit.
        known, others = (), asked
    kept = {*state.settings.packages, *known} - {*for_apt(dropped)[0]}
    state.settings = state.settings._replace(packages=tuple(sorted(kept)))
    entry.declared += known
    if others:
        entry.leave(f"the system's packages {listing(others)}, if the server needs them")
    if dropped:
        entry.leave(f"it removes the system's packages {listing(dropped)}")
