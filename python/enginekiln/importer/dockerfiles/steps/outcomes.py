"""Whether what a RUN did here is what it does in its image, and what it leaves to the user."""

import re
from collections.abc import Collection, Mapping

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, warn
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.steps.commands import Command
from enginekiln.importer.dockerfiles.steps.state import State
from enginekiln.importer.scripts import output, sandbox
from enginekiln.importer.scripts.container import Result
from enginekiln.importer.scripts.expectations import OURS
from enginekiln.importer.scripts.running import made_up, quoted
from enginekiln.patches.patching import Files

# What a failure says when it comes from the sandbox, which lacks the base image's own things.
_LACKS = re.compile(
    r": (command )?not found$|No such file|Read-only file system|No module named|Permission denied"
    r"|not permitted|cannot \w+ here|can't (cd|open)|cannot open|PackageNotFound|\(s\) not found"
    r"|Directory nonexistent"
)
_SHOWN = 10


def judge(
    state: State, entry: Entry, command: Command, result: Result, changes: Mapping[str, Files]
) -> None:
    """Refuse a step whose effect on the engine is not known in full."""
    settings, draft = state.build.settings, state.build.draft
    code, said = result.outcome
    skip = f"To go on without it, add --skip {entry.line}. {quoted(result)}"
    if code is None:
        seconds = settings.limits.seconds
        raise InputError(f"it was stopped after {seconds} s. Raise --timeout. {skip}")
    if code and said.startswith("bwrap: "):
        raise InputError(f"the sandbox cannot be set up for it. {skip}")
    if code and (hidden := [path for path in command.files if sandbox.is_the_hosts(path)]):
        raise InputError(
            f"the sandbox shows this machine's folder in place of {hidden[0]}. Put that file "
            f"elsewhere, such as in /usr/local/bin. {skip}"
        )
    fetches, earlier = result.logged("network"), "\n".join(state.unfetched.values())
    edits = bool(changes) or command.means_to_edit or command.runs_a_download(earlier)
    if edits and fetches:
        raise state.needs_network(entry, fetches[0])
    # Even if it goes on, as `patch` does with nothing to read.
    if edits and earlier and (entry.line in state.unfetched or _lacks_a_download(said, earlier)):
        what = f"line {max(state.unfetched)} could not download"
        raise InputError(f"{state.needs_network(entry, what)} {quoted(result)}")
    excuse = _excuse(
        result, [series.start.source.engine.package for series in draft.series.values()]
    )
    if code and changes and excuse and not settings.force:
        raise InputError(
            f"it stopped after changing files, as {excuse}. If the rest of it only checks, add "
            f"--force. {skip}"
        )
    if code and not fetches and ((edits and not changes) or not excuse):
        raise InputError(
            f"it failed with status {code} on {draft.source}. Import it on the release that it "
            f"was written for, with what its base image sets in --env and --site. {skip}"
        )
    if fetches:
        cause = f"it needs the network ({fetches[0]})" + ", and stopped there" * bool(code)
        state.give_up(entry, cause, command.text)
    elif code:
        state.give_up(entry, f"{excuse}, and stopped there")
    _check_files(state, result, changes)


def _lacks_a_download(said: str, fetching: str) -> bool:
    lines = [line for line in said.splitlines() if _LACKS.search(line)]
    names = {
        name for path in re.findall(r"\S*[/.]\w\S*", "\n".join(lines)) for name in _words(path)
    }
    return not names.isdisjoint(_words(fetching) - {"tmp", "usr", "bin", "sh", "opt", "python3"})


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w[\w.+-]*\w", text))


def _excuse(result: Result, packages: Collection[str]) -> str:
    """Why a step that failed here may work in its image. `packages` are those that are whole."""
    if unknown := result.logged("needs") + result.logged("text"):
        return f"it asks for {unknown[0]}, which is not installed here"
    for line in reversed(result.outcome.output.splitlines()[-3:]):
        is_real = any(re.search(rf"named '{name}\b|-packages/{name}\b", line) for name in packages)
        if _LACKS.search(line) and not is_real:
            return f"it needs more of the base image ({line.strip()[:200]})"
    if used := result.logged("absent") + result.logged("stand-in") + result.logged("installs"):
        return f"it needs {used[0]}, which is not installed here"
    return ""


def _check_files(state: State, result: Result, changes: Mapping[str, Files]) -> None:
    for files in changes.values():
        if cause := made_up(files, OURS):
            raise InputError(f"it {cause}.")
    if changes and (asked := result.logged("needs")) and not state.build.settings.force:
        raise InputError(
            f"it asks for {listing(asked)}, which is not known here, and went on without it. "
            "If its edits do not depend on that, add --force."
        )
    for path in result.written:
        if name := state.machine.installed_name(path):
            site = path.removesuffix(f"/{name}")
            raise InputError(f"it writes {path}, where the engine was not. Add --site {site}.")


def describe(
    state: State, entry: Entry, command: Command, result: Result, has_edited: bool
) -> None:
    said, where = result.outcome.output, f"{state.build.recipe.path}:{entry.line}"
    if has_edited or command.means_to_edit:
        for line in output.skipped(said)[:_SHOWN]:
            warn(f"{where} may have run only in part: {line}")
            entry.explain("it may have run only in part")
        if absent := result.logged("absent"):
            entry.explain(f"it looked for {listing(absent)}, which only the image may have")
        for line in output.fuzzy(said):
            note(f"{where} used fuzz, so read the patch: {line}")
    if command.means_to_edit and not has_edited:
        release = state.build.draft.source
        warn(f"{where} looks like an edit, and changes nothing in {release}")
        entry.leave(f"it looks like an edit, and changes nothing in {release}")
    if packages := result.logged("apt"):
        entry.leave(f"the system's packages {listing(packages)}")
    if programs := result.logged("system"):
        entry.leave(f"it sets the system up with {listing(programs)}")
    ours = ("/etc/ld.so.cache", *(f"{folder}/" for folder in (OURS, *result.logged("venv"))))
    written = [p for p in result.written if not p.startswith(ours) and "/__pycache__/" not in p]
    if written:
        state.outside[entry.line] = written
    elif not (entry.patches or entry.packages or entry.left or entry.remarks):
        entry.explain("it changes no package, and writes no file")
