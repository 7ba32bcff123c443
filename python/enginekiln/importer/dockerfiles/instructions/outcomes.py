"""Decides whether a RUN did here what it would do in its real image, and reports the rest."""

import re
from collections.abc import Collection, Mapping

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.instructions.commands import Command
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.scripts import output, sandbox
from enginekiln.importer.scripts.container import Result
from enginekiln.importer.scripts.layouts import RUN_FOLDER
from enginekiln.importer.scripts.running import quoted, reason_to_distrust
from enginekiln.patches.patching import Files

# Messages that show a failure to come from the sandbox, which lacks the base image's own files.
_LACKS = re.compile(
    r": (command )?not found$|No such file|Read-only file system|No module named|Permission denied"
    r"|not permitted|cannot \w+ here|can't (cd|open)|cannot open|PackageNotFound|\(s\) not found"
    r"|Directory nonexistent"
)


def judge(
    state: StageState, entry: Entry, command: Command, result: Result, changes: Mapping[str, Files]
) -> None:
    """Refuse a RUN whose effect on the engine is not fully known, and report other failures."""
    options, draft = state.build.options, state.build.draft
    code, printed = result.code, result.output
    skip = f"To go on without it, add --skip {entry.line}. {quoted(result)}"
    if code is None:
        seconds = options.limits.seconds
        raise InputError(f"it was stopped after {seconds} s. Raise --timeout. {skip}")
    if code and printed.startswith("bwrap: "):
        raise InputError(f"the sandbox cannot be set up for it. {skip}")
    if code and (hidden := [path for path in command.files if sandbox.is_host_path(path)]):
        raise InputError(
            f"the sandbox shows this machine's folder in place of {hidden[0]}. Put that file "
            f"elsewhere, such as in /usr/local/bin. {skip}"
        )
    fetches, earlier = result.logged("network"), state.failed_downloads
    edits = bool(changes) or command.means_to_edit or command.runs_a_download(earlier)
    if edits and fetches:
        raise state.needs_network(entry, fetches[0])
    # A missing download counts even if the step succeeds, as `patch` does with empty input.
    if edits and earlier and (entry.line in state.unfetched or _lacks_a_download(printed, earlier)):
        what = f"line {max(state.unfetched)} could not download"
        raise InputError(f"{state.needs_network(entry, what)} {quoted(result)}")
    packages = [series.start.source.engine.package for series in draft.series.values()]
    sandbox_cause = _sandbox_cause(result, packages)
    if code and changes and sandbox_cause and not options.force:
        raise InputError(
            f"it stopped after changing files, as {sandbox_cause}. If the rest of it only "
            f"checks, add --force. {skip}"
        )
    if code and not fetches and ((edits and not changes) or not sandbox_cause):
        raise InputError(
            f"it failed with status {code} on {draft.source}. Import it on the release that it "
            f"was written for, with what its base image sets in --env and --site. {skip}"
        )
    if fetches:
        cause = f"it needs the network ({fetches[0]})" + ", and stopped there" * bool(code)
        state.give_up(entry, cause, command.text)
    elif code:
        state.give_up(entry, f"{sandbox_cause}, and stopped there")
    elif edits and not options.force:
        written = [path for files in changes.values() for path in files if files[path]]
        if signs := output.signs_of_a_partial_run(result, written):
            raise InputError(f"it {output.partial_run_error(signs)}. {skip}")
    _check_files(state, result, changes)


def _lacks_a_download(printed: str, fetching: str) -> bool:
    """Say whether an output complains of a missing file that a failed download names."""
    lines = "\n".join(filter(_LACKS.search, printed.splitlines()))
    names = _words(" ".join(re.findall(r"\S*[/.]\w\S*", lines)))
    return not names.isdisjoint(_words(fetching) - {"tmp", "usr", "bin", "sh", "opt", "python3"})


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w[\w.+-]*\w", text))


def _sandbox_cause(result: Result, packages: Collection[str]) -> str:
    """Say why a step that failed here may work in its real image, or return "".

    `packages` are fully installed here, so a complaint about one of them is a real failure.
    """
    if unknown := result.logged("needs") + result.logged("text"):
        return f"it asks for {unknown[0]}, which is not installed here"
    for line in reversed(result.output.splitlines()[-3:]):
        is_real = any(re.search(rf"named '{name}\b|-packages/{name}\b", line) for name in packages)
        if _LACKS.search(line) and not is_real:
            return f"it needs more of the base image ({line.strip()[:200]})"
    if used := result.logged("absent") + result.logged("stub") + result.logged("installs"):
        return f"it needs {used[0]}, which is not installed here"
    return ""


def _check_files(state: StageState, result: Result, changes: Mapping[str, Files]) -> None:
    """Refuse edits that depend on the sandbox, and writes to a site-packages without the engine."""
    for files in changes.values():
        if cause := reason_to_distrust(files, result, RUN_FOLDER, state.build.options.force):
            raise InputError(f"it {cause}.")
    for path in result.written:
        if name := state.rootfs.installed_name(path):
            site = path.removesuffix(f"/{name}")
            raise InputError(f"it writes {path}, where the engine was not. Add --site {site}.")


def describe(
    state: StageState, entry: Entry, command: Command, result: Result, has_edited: bool
) -> None:
    """Add to the entry what a RUN did beyond its patches, and warn of doubtful edits."""
    where = f"{state.build.dockerfile.path}:{entry.line}"
    if has_edited or command.means_to_edit:
        if output.report_doubts(where, result):
            entry.explain("it may have run only in part")
        if absent := result.logged("absent"):
            entry.explain(f"it looked for {listing(absent)}, which only the image may have")
    if command.means_to_edit and not has_edited:
        release = state.build.draft.source
        warn(f"{where} looks like an edit, and changes nothing in {release}")
        entry.leave(f"it looks like an edit, and changes nothing in {release}")
    if packages := result.logged("apt"):
        entry.leave(f"the system's packages {listing(packages)}")
    if programs := result.logged("system"):
        entry.leave(f"it sets the system up with {listing(programs)}")
    ours = ("/etc/ld.so.cache", *(f"{folder}/" for folder in (RUN_FOLDER, *result.logged("venv"))))
    written = [p for p in result.written if not p.startswith(ours) and "/__pycache__/" not in p]
    if written:
        state.outside[entry.line] = written
    elif not (entry.patches or entry.packages or entry.left or entry.remarks):
        entry.explain("it changes no package, and writes no file")
