"""Tries each reading of a script, and takes the files from the one that works."""

import ast
import posixpath
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, say, warn
from enginekiln.base.text import decode_saved, encode
from enginekiln.engines.engine import SITE, Engine
from enginekiln.engines.source import File
from enginekiln.importer.change import Change, listing
from enginekiln.importer.litter import SOURCES, backups
from enginekiln.importer.scripts import expectations, output, sandbox
from enginekiln.importer.scripts.belongings import Belongings, belongings
from enginekiln.importer.scripts.container import OWN, Container, Launch, Result
from enginekiln.importer.scripts.expectations import OURS, Reading
from enginekiln.importer.scripts.stage import Stage
from enginekiln.patches.patching import Files, PatchedTree

_SHOWN_LINES = 40
FOLLOWS_LINKS = re.compile(r"/\*\*|\*\*/|recursive *= *True|followlinks|find -L")
_UNKNOWN = re.compile(rb"<unknown to enginekiln: [^>]*>")


class Options(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]
    limits: sandbox.Limits
    confined: bool


class _Attempt(NamedTuple):
    result: Result
    files: Files
    backups: list[str]
    is_doubted: bool  # A guess that only cleared files away, as if it had hit a cache.
    is_lost: bool  # It looked for the engine, or wrote to it, where this reading has none.

    @property
    def worked(self) -> bool:
        return self.result.outcome.code == 0 and bool(self.files) and not self.is_doubted


def is_python(name: str, text: str) -> bool:
    first = text.partition("\n")[0]
    if first.startswith("#!") or name.endswith((".py", ".sh")):
        return "python" in first if first.startswith("#!") else name.endswith(".py")
    return bool(re.search(r"^(import|from) \w", text, re.M)) and "<<" not in text


def import_script(tree: PatchedTree, script: Path, options: Options, force: bool) -> Change:
    text = decode_saved(script.read_bytes(), script)
    python = is_python(script.name, text)
    own = belongings(script, text, " ".join([*options.arguments, *options.variables.values()]))
    follows_links = bool(FOLLOWS_LINKS.search(own.text))
    confinement = sandbox.confinement(follows_links) if options.confined else None
    if not python:
        own.files[own.script] = File(encode(text.replace("\r\n", "\n")), executable=True)
    with tempfile.TemporaryDirectory(prefix="enginekiln-import-") as scratch:
        container = Container(Path(scratch), tree.source, confinement)
        attempts = _attempts(tree, script, text, own, container, options)
    worked = [attempt for attempt in attempts if attempt.worked]
    if not worked:
        raise _failure(tree, script, own, attempts)
    best = min(worked, key=lambda attempt: attempt.is_lost)
    _check_values(script, best, container.path(OURS), force)
    _report(script, own, best)
    return Change(best.files, _docstring(text) if python else "")


def _attempts(
    tree: PatchedTree,
    script: Path,
    text: str,
    own: Belongings,
    container: Container,
    options: Options,
) -> list[_Attempt]:
    """Up to the first that works, and finds all that it looks for."""
    engine, stage = tree.source.engine, Stage(tree, container.site)
    # Without a sandbox, fixed paths are the host's.
    paths = expectations.absolute_paths(own.text) if options.confined else []
    copies = expectations.own_files(engine, paths, own)
    # /opt/fixes/vllm/engine.py may be the script's own file, and not the engine's.
    sources = [p for p in paths if any(f"{copy}/".startswith(f"{p}/") for copy in copies)]
    others = [path for path in paths if path not in sources]
    readings = [*expectations.readings(engine, others, stage.paths)]
    readings += expectations.readings(engine, paths, stage.paths)
    places = {place.path for reading in readings for place in reading.places}
    launches: dict[Launch, Reading] = {}
    folders = [container.path(f"{OWN}/{name}") for name in expectations.working_folders(own)]
    for reading in readings:
        launch = _launch(engine, reading, text, own, container, options)
        for folder in [launch.folder] if reading.inside else folders:
            launches.setdefault(launch._replace(folder=folder), reading)
    attempts = []
    for launch, reading in launches.items():
        result = container.run(launch, own, copies, paths, options.limits)
        more = expectations.rearranged(paths, own, output.missed(result.outcome.output))
        if (wider := expectations.own_files(engine, more, own) | copies) != copies:
            stage.undo(stage.touched())
            result = container.run(launch, own, copies := wider, paths, options.limits)
        if result.outcome.code is None:
            cause = (
                f"was stopped after {options.limits.seconds} s. If it needs longer, raise --timeout"
            )
            raise _error(script, cause, result)
        touched = stage.touched()
        files = {} if result.outcome.code else stage.changes(touched, script)
        spare = backups_among(tree, files)
        files = {path: file for path, file in files.items() if path not in spare}
        strays = [*result.outside, output.missed(result.outcome.output)]
        absent = places - {place.path for place in reading.places}
        is_lost = any(f"{place}/" in f"{line}/" for line in strays for place in absent)
        is_doubted = reading.is_guess and bool(files) and not _is_edit(tree, files)
        attempts.append(_Attempt(result, files, spare, is_doubted, is_lost))
        if attempts[-1].worked and not is_lost:
            break
        stage.undo(touched)
    return attempts


def _launch(
    engine: Engine,
    reading: Reading,
    text: str,
    own: Belongings,
    container: Container,
    options: Options,
) -> Launch:
    site, script = container.path(reading.site), container.path(f"{OWN}/{own.script}")

    def expanded(word: str) -> str:
        return word.replace("{site}", site).replace("{package}", f"{site}/{engine.package}")

    arguments, variables = list(map(expanded, options.arguments)), {}
    if reading.told:
        told = expectations.variables(own.text, engine, reading)
        variables = {name: container.path(path) for name, path in told.items()}
        if not arguments and expectations.takes_argument(text):
            arguments = [container.path(reading.told)]
    variables |= {name: expanded(value) for name, value in options.variables.items()}
    return Launch(
        (container.python if is_python(own.script, text) else "bash", script, *arguments),
        tuple(variables.items()),
        container.path(reading.told) if reading.inside else posixpath.dirname(script),
        reading.site,
        reading.places,
    )


def backups_among(tree: PatchedTree, files: Files) -> list[str]:
    def before(name: str) -> bytes | None:
        file = tree.get(tree.source.engine.tree_path(SITE + name)) or tree.get(name)
        return file.data if file else None

    paths = {path.removeprefix(SITE): path for path in files}
    written = {name: file.data for name, path in paths.items() if (file := files[path])}
    return [paths[name] for name in backups(written, before)]


def _is_edit(tree: PatchedTree, files: Files) -> bool:
    """Clearing a cache deletes files, and may leave a stamp."""
    return any(
        file and (tree.get(path) or path.endswith((*SOURCES, ".json")))
        for path, file in files.items()
    )


def made_up(files: Files, ours: str) -> str:
    """The complaint, if a file holds what only the sandbox made up."""
    for path, file in files.items():
        if file and (value := _UNKNOWN.search(file.data)):
            return f"writes {value[0].decode(errors='replace')} into {path}. Write that value out"
        if file and encode(ours) in file.data:
            cause = f"writes a path of this run into {path}, and a wheel can be installed anywhere"
            return f"{cause}. Make that path relative"
    return ""


def _check_values(script: Path, attempt: _Attempt, ours: str, force: bool) -> None:
    """Refuse a result that holds, or hangs on, what only the sandbox made up."""
    if cause := made_up(attempt.files, ours):
        raise _error(script, cause, attempt.result)
    if (others := attempt.result.logged("replaces")) and not force:
        cause = (
            f"installs {listing(others)}, which may be another build of the engine. Import it on "
            "that build or, if it is none, add --force"
        )
        raise _error(script, cause, attempt.result)
    if (asked := attempt.result.logged("needs")) and not force:
        cause = f"asks for {listing(asked)}, which is not known here, and went on without it"
        raise _error(
            script, f"{cause}. If its edits do not depend on that, add --force", attempt.result
        )


def _report(script: Path, own: Belongings, attempt: _Attempt) -> None:
    result, said = attempt.result, attempt.result.outcome.output
    for line in said.splitlines()[-_SHOWN_LINES:]:
        say(f"  | {line}")
    for line in output.skipped(said)[:_SHOWN_LINES]:
        warn(f"{script} may have run only in part: {line}")
    for path in (path for path in attempt.backups if path.endswith(".rej")):
        warn(f"{script} left {path}, so a hunk of its diff did not fit")
    if result.outside:
        warn(f"{script} wrote {listing(result.outside)}, which no wheel holds")
    if packages := result.logged("installs") + result.logged("replaces"):
        warn(f"{script} installs or removes {listing(packages)}, which is left to your image")
    used = [name for name in result.logged("text") if f": {name}>" not in said]
    if used := used + result.logged("needs"):
        warn(f"{script} may have acted on {listing(used)}, which is not known here")
    written = {file.data for file in attempt.files.values() if file and file.data}
    copied = {posixpath.dirname(name) for name, file in own.files.items() if file.data in written}
    if own.withheld:
        folders = tuple(f"{folder}/" for folder in copied - {posixpath.dirname(own.script)})
        is_missed = any(name.startswith(folders) for name in own.withheld)
        (warn if is_missed else note)(f"{script} was not shown {listing(own.withheld)}")
    for line in output.fuzzy(said):
        note(f"{script} used fuzz, so read the patch: {line}")
    for names, text in (
        (attempt.backups, "left backups, which stay out of the patch"),
        (result.logged("link"), "made links, and the patch has copies in their place"),
        (result.logged("stand-in"), "got stand-ins, which know only their place and version"),
    ):
        if names:
            note(f"{script} {text}: {listing(names)}")


def _failure(
    tree: PatchedTree, script: Path, own: Belongings, attempts: list[_Attempt]
) -> InputError:
    # A reading that found the files has more to say than one that did not.
    attempt = min(attempts, key=lambda a: (not a.is_doubted, output.lacks(a.result.outcome.output)))
    if attempt.is_doubted:
        cause = (
            f"edits no file, but would change {listing(list(attempt.files))} if a path that it "
            "names meant the package. If one does, give it as {package} in --env or after `--`"
        )
    elif code := attempt.result.outcome.code:
        cause = (
            f"failed with status {code} on {tree.source}. Import it on the release that it was "
            "written for, with its arguments after `--`"
        )
    else:
        cause = (
            f"changed nothing in {tree.source}. Its edits missed or are there already, or it only "
            "patches a running process"
        )
    if own.withheld:
        cause += f". It was not shown {listing(own.withheld)}"
    return _error(script, cause, attempt.result)


def _error(script: Path, cause: str, result: Result) -> InputError:
    return InputError(f"{script} {cause}. {quoted(result)}")


def quoted(result: Result) -> str:
    # The script's own traceback is its output, not a crash of this program.
    said = result.outcome.output.replace("Traceback (most recent call last):", "Its call stack:")
    shown = "".join(f"\n  | {line[:500]}" for line in said.splitlines()[-_SHOWN_LINES:])
    return f"It said:{shown}" if shown else "It said nothing."


def _docstring(text: str) -> str:
    try:
        return ast.get_docstring(ast.parse(text)) or ""
    except (SyntaxError, ValueError):
        return ""
