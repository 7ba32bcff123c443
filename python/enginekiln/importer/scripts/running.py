"""Imports a patch script: runs it in one layout after another, and takes the first real edit."""

import ast
import re
import tempfile
from pathlib import Path
from posixpath import dirname
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.private_files import SOURCE_SUFFIXES
from enginekiln.base.reporting import note, say, warn
from enginekiln.base.text import decode, decode_saved, encode
from enginekiln.engines.engine import SITE
from enginekiln.engines.source import File
from enginekiln.importer.change import Change, listing
from enginekiln.importer.draft import Draft
from enginekiln.importer.ignored_files import backups
from enginekiln.importer.options import ImportOptions, expand_places
from enginekiln.importer.scripts import layouts, output, sandbox
from enginekiln.importer.scripts.companions import Companions
from enginekiln.importer.scripts.container import SCRIPT_FOLDER, VENV, Container, Invocation, Result
from enginekiln.importer.scripts.layouts import RUN_FOLDER, EnginePlace, Layout
from enginekiln.importer.scripts.lookups import Lookups, lookups_in
from enginekiln.importer.scripts.script_inputs import find_script_inputs
from enginekiln.importer.scripts.site_packages import SitePackages
from enginekiln.patches.patching import Files, PatchedTree

_SHOWN_LINES = 40
_LACKS = "looked for {} in vain. If it is to edit that too, lock it with `enginekiln pin --with`"
FOLLOWS_LINKS = re.compile(r"/\*\*|\*\*/|recursive *= *True|followlinks|find -L")
# How a value from a stub prints.
_UNKNOWN = re.compile(rb"<unknown to enginekiln: [^>]*>")


class _Attempt(NamedTuple):
    """One run of the script, and the files that it changed."""

    result: Result
    changes: dict[str, Files]  # By package.
    backups: list[str]
    lookups: Lookups
    only_deleted: bool  # The layout was a guess, and the script only deleted files, as in a cache.
    looked_elsewhere: bool  # It also looked for the engine at a path that this layout lacks.
    spares_engine: bool  # It changed only other packages.

    @property
    def doubts(self) -> tuple[bool, ...]:
        """The signs that another layout would give more edits, the strongest first."""
        return bool(self.lookups.unreached), self.spares_engine, self.looked_elsewhere

    @property
    def files(self) -> Files:
        return {path: file for files in self.changes.values() for path, file in files.items()}

    @property
    def worked(self) -> bool:
        return self.result.code == 0 and bool(self.files) and not self.only_deleted


def import_script(draft: Draft, script: Path, options: ImportOptions) -> Change:
    """Run a script on a copy of the tree, and return its edits. Refuse any that are in doubt."""
    with tempfile.TemporaryDirectory(prefix="enginekiln-import-") as scratch:
        return _ScriptImport(draft, script, options, Path(scratch)).run()


class _ScriptImport:
    def __init__(self, draft: Draft, script: Path, options: ImportOptions, scratch: Path) -> None:
        tree, cpu = draft.own.tree, draft.spec.target.cpu
        self._tree, self._script, self._options = tree, script, options
        self._text = text = decode_saved(script.read_bytes(), script)
        self._is_python = _is_python(script.name, text)
        passed = " ".join([*options.arguments, *options.variables.values()])
        self._inputs = inputs = find_script_inputs(script, text, passed)
        if not self._is_python:  # Bash cannot run a script with CRLF line ends.
            inputs.files[inputs.script] = File(encode(text.replace("\r\n", "\n")), executable=True)
        follows_links = bool(FOLLOWS_LINKS.search(inputs.text))
        confinement = sandbox.confinement(follows_links) if options.sandboxed else None
        self._container = Container(scratch, tree.source, cpu, confinement, options.limits)
        self._site = SitePackages(tree, self._container.site)
        self._companions = Companions(draft, self._container, self._site, script, options.force)

    def run(self) -> Change:
        while True:
            attempts = self._try_layouts()
            worked = [attempt for attempt in attempts if attempt.worked]
            best = min(worked, key=lambda attempt: attempt.doubts, default=None)
            lookups = [attempt.lookups for attempt in ([best] if best else attempts)]
            if not self._companions.unpack(lookups, has_worked=bool(best)):
                break
        if not best:
            raise self._failure(attempts)
        run_folder, force = self._container.path(RUN_FOLDER), self._options.force
        if cause := reason_to_distrust(best.files, best.result, run_folder, force):
            raise self._error(cause, best.result)
        if (others := best.result.logged("replaces")) and not force:
            cause = f"installs {listing(others)}, which may be another build of the engine"
            fix = "Import it on that build or, if it is none, add --force"
            raise self._error(f"{cause}. {fix}", best.result)
        if (signs := output.signs_of_a_partial_run(best.result, best.backups)) and not force:
            raise self._error(output.partial_run_error(signs), best.result)
        if (unreached := best.lookups.unreached) and not force:
            cause = (
                f"looks for {listing(unreached)} where the engine is not, or fails where it is. "
                "Give it {package} or {site}, in --env or after `--`. If the edits that it did "
                "make are all that you need, add --force"
            )
            raise self._error(cause, best.result)
        if (sources := best.lookups.sources) and not force:
            cause = (
                f"looks for {listing(sources)}, and this base has only the binaries that those "
                "went into. To take its other edits alone, add --force"
            )
            raise self._error(cause, best.result)
        self._report(best)
        changes = dict(best.changes)
        own = changes.pop(self._tree.source.engine.name, {})
        header = _docstring(self._text) if self._is_python else ""
        return Change(own, header, changes, is_script=True)

    def _try_layouts(self) -> list[_Attempt]:
        """Run the script in each layout, until it works and finds all that it looks for."""
        inputs, site, engine = self._inputs, self._site, self._tree.source.engine
        # Without a sandbox, fixed paths are the host's.
        paths = layouts.absolute_paths(inputs.text) if self._options.sandboxed else []
        copies = layouts.expected_copies(engine, paths, inputs)
        # /opt/fixes/vllm/engine.py may be the script's own file, and not the engine's.
        others = [p for p in paths if not any(f"{copy}/".startswith(f"{p}/") for copy in copies)]
        calls: dict[Invocation, Layout] = {}
        for named in (others, paths):
            for layout in layouts.candidate_layouts(engine, named, site.engine_copy.paths):
                calls |= {call: layout for call in self._invocations(layout) if call not in calls}
        places = {place.path for call in calls for place in call.places}
        attempts: list[_Attempt] = []
        for number, (call, layout) in enumerate(calls.items(), 1):
            again = f" again, in layout {number} of {len(calls)}" if attempts else ""
            say(f"Running {self._script.name}{again}")
            result = self._container.run(call, inputs, copies, paths)
            if self._companions.add_stubs_for(result):
                site.undo(site.touched())
                result = self._container.run(call, inputs, copies, paths)
            more = layouts.paths_for_missed_files(paths, inputs, output.missed(result.output))
            if (wider := layouts.expected_copies(engine, more, inputs) | copies) != copies:
                site.undo(site.touched())
                result = self._container.run(call, inputs, copies := wider, paths)
            if result.code is None:
                fix = "If it needs longer, raise --timeout"
                cause = f"was stopped after {self._options.limits.seconds} s. {fix}"
                raise self._error(cause, result)
            absent = places - {place.path for place in layout.places}
            attempts.append(attempt := self._collect(result, layout, absent))
            if attempt.worked and not any(attempt.doubts):
                break
        return attempts

    def _collect(self, result: Result, layout: Layout, absent: set[str]) -> _Attempt:
        """Read what a run has changed, and undo it. `absent` are the other layouts' places."""
        site, changes, backup_files, is_edit = self._site, {}, [], False
        # Without a sandbox, a trace shows the folder that site-packages links to, as well.
        folders = (self._container.path(layout.site), str(self._container.site))
        lookups = lookups_in(result.accesses, [*layout.places, *map(EnginePlace, folders)], site)
        touched = site.touched()
        for name, copy in () if result.code else site.copies.items():
            files = copy.changes(touched[name], self._script)
            backup_files += (own_backups := backups_among(copy.tree, files))
            if files := {path: file for path, file in files.items() if path not in own_backups}:
                changes[name] = files
                is_edit |= _is_edit(copy.tree, files)
        site.undo(touched)
        strays = [*result.outside, output.missed(result.output)]
        looked_elsewhere = any(f"{place}/" in f"{line}/" for line in strays for place in absent)
        only_deleted = layout.is_guess and bool(changes) and not is_edit
        spares_engine = self._tree.source.engine.name not in changes
        return _Attempt(
            result, changes, backup_files, lookups, only_deleted, looked_elsewhere, spares_engine
        )

    def _invocations(self, layout: Layout) -> list[Invocation]:
        """Build the script's command and variables for a layout, once for each working folder."""
        engine, inputs, path = self._tree.source.engine, self._inputs, self._container.path
        site, variables = path(layout.site), {}
        arguments = [expand_places(word, site, engine.package) for word in self._options.arguments]
        if layout.passed_path:
            found = layouts.variables(inputs.text, engine, layout)
            variables = {name: path(value) for name, value in found.items()}
            if not arguments and layouts.TAKES_ARGUMENT.search(self._text):
                arguments = [path(layout.passed_path)]
        variables |= self._options.expanded_variables(site, engine.package)
        variables.update([self._site.variable])
        program = path(f"{VENV}/bin/python3") if self._is_python else "bash"
        command = (program, path(f"{SCRIPT_FOLDER}/{inputs.script}"), *arguments)
        call = Invocation(command, tuple(variables.items()), "", layout.site, layout.places)
        own_folders = (f"{SCRIPT_FOLDER}/{name}" for name in layouts.working_folders(inputs))
        folders = [layout.passed_path] if layout.runs_there else own_folders
        return [call._replace(folder=path(folder)) for folder in folders]

    def _report(self, attempt: _Attempt) -> None:
        """Show the script's output, and warn of all that it did which the patch does not hold."""
        script, inputs, result = self._script, self._inputs, attempt.result
        for line in result.output.splitlines()[-_SHOWN_LINES:]:
            say(f"  | {line}")
        output.report_doubts(script, result)
        packages = result.logged("installs") + result.logged("replaces")
        # A withheld file matters if the script has copied others from its folder into the engine.
        written = {file.data for file in attempt.files.values() if file and file.data}
        copied = {dirname(name) for name, file in inputs.files.items() if file.data in written}
        folders = tuple(f"{folder}/" for folder in copied - {dirname(inputs.script)})
        is_missed = any(name.startswith(folders) for name in inputs.withheld)
        unfound = attempt.lookups.sources + attempt.lookups.unreached
        for report, names, text in (
            (warn, result.outside, "wrote {}, which no wheel holds"),
            (warn, sorted({*attempt.lookups.missed, *result.logged("unfound")}), _LACKS),
            (warn, unfound, "did not find {}, so any edit of those is left out"),
            (warn, packages, "installs or removes {}, which is left to your image"),
            (warn, unknown_values(result), "may have acted on {}, which is not known here"),
            (warn if is_missed else note, inputs.withheld, "was not shown {}"),
            (note, attempt.backups, "left backups, which stay out of the patch: {}"),
            (note, result.logged("link"), "made links, which the patch holds as copies: {}"),
            (note, result.logged("stub"), "got stubs, which know only their path and version: {}"),
        ):
            if names:
                report(f"{script} {text.format(listing(names))}")

    def _failure(self, attempts: list[_Attempt]) -> InputError:
        """Explain why no attempt worked, by the one that found the most of what it looked for."""
        likeliest = [attempt for attempt in attempts if attempt.only_deleted] or attempts
        attempt = min(likeliest, key=lambda attempt: output.count_complaints(attempt.result.output))
        if attempt.only_deleted:
            cause = (
                f"edits no file, but would change {listing(list(attempt.files))} if a path that it "
                "names meant the package. If one does, give it as {package} in --env or after `--`"
            )
        elif code := attempt.result.code:
            cause = (
                f"failed with status {code} on {self._tree.source}. Import it on the release that "
                "it was written for, with its arguments after `--`"
            )
        else:
            cause = (
                f"changed nothing in {self._tree.source}. Its edits missed or are there already, "
                "or it only patches a running process"
            )
        if missed := sorted(attempt.lookups.missed):
            cause += f". It {_LACKS.format(listing(missed))}"
        if self._inputs.withheld:
            cause += f". It was not shown {listing(self._inputs.withheld)}"
        return self._error(cause, attempt.result)

    def _error(self, cause: str, result: Result) -> InputError:
        return InputError(f"{self._script} {cause}. {quoted(result)}")


def _is_python(name: str, text: str) -> bool:
    """Tell a Python script from a shell script."""
    first = text.partition("\n")[0]
    if first.startswith("#!") or name.endswith((".py", ".sh")):
        return (
            bool(re.search("python|uv run", first)) if first[:2] == "#!" else name.endswith(".py")
        )
    return bool(re.search(r"^(import|from) \w", text, re.M)) and "<<" not in text


def backups_among(tree: PatchedTree, files: Files) -> list[str]:
    """List the changed files that are only backups of others."""

    def before(name: str) -> bytes | None:
        file = tree.get(tree.source.engine.tree_path(SITE + name)) or tree.get(name)
        return file.data if file else None

    paths = {path.removeprefix(SITE): path for path in files}
    written = {name: file.data for name, path in paths.items() if (file := files[path])}
    return [paths[name] for name in backups(written, before)]


def _is_edit(tree: PatchedTree, files: Files) -> bool:
    """Tell an edit from the clearing of a cache, which deletes files and may leave a stamp."""
    return any(
        file and (tree.get(path) or path.endswith((*SOURCE_SUFFIXES, ".json")))
        for path, file in files.items()
    )


def unknown_values(result: Result) -> list[str]:
    """List the stubs' values that a script may have acted on. One that it printed is harmless."""
    unprinted = [name for name in result.logged("text") if f": {name}>" not in result.output]
    return result.logged("needs") + unprinted


def reason_to_distrust(files: Files, result: Result, ours: str, force: bool) -> str:
    """Say why edits may be wrong, if they hold or depend on a value that the sandbox made up.

    `ours` is a folder that exists only in this run.
    """
    for path, file in files.items():
        if file and (value := _UNKNOWN.search(file.data)):
            return f"writes {decode(value[0])} into {path}. Write that value out"
        if file and encode(ours) in file.data:
            cause = f"writes a path of this run into {path}, and a wheel can be installed anywhere"
            return f"{cause}. Make that path relative"
    if (asked := unknown_values(result)) and not force:
        cause = f"asks for {listing(asked)}, which is not known here, and went on without it"
        return f"{cause}. If its edits do not depend on that, add --force"
    return ""


def quoted(result: Result) -> str:
    """Format the end of a command's output for an error message."""
    # Reword the script's traceback, so that it does not look like a crash of enginekiln.
    said = result.output.replace("Traceback (most recent call last):", "Its call stack:")
    shown = "".join(f"\n  | {line[:500]}" for line in said.splitlines()[-_SHOWN_LINES:])
    return f"It said:{shown}" if shown else "It said nothing."


def _docstring(text: str) -> str:
    try:
        return ast.get_docstring(ast.parse(text)) or ""
    except (SyntaxError, ValueError):
        return ""
