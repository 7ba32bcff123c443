"""Runs a patch script, unedited, against a throw-away copy of the engine."""

import ast
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.base.text import decode_saved
from enginekiln.commands.importing import expectations, sandbox
from enginekiln.commands.importing.belongings import belongings
from enginekiln.commands.importing.change import Change
from enginekiln.commands.importing.expectations import Reading
from enginekiln.commands.importing.stage import SITE, Stage
from enginekiln.engines.source import File
from enginekiln.patches.patching import PatchedTree, write_file

_INSIDE = Path("/run/enginekiln")
_PARTIAL = re.compile(
    r"warn|skip|fail|error|miss|not found|not appl|no match|unable|could ?n.?t|cannot|fuzz|noop",
    re.I,
)


class Options(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]
    limits: sandbox.Limits
    confined: bool


class _Run(NamedTuple):
    """All that differs between two readings of a script."""

    arguments: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    links: tuple[tuple[str, str], ...]
    folder: str


def is_python(name: str, text: str) -> bool:
    first = text.partition("\n")[0]
    if first.startswith("#!") or name.endswith((".py", ".sh")):
        return "python" in first if first.startswith("#!") else name.endswith(".py")
    return bool(re.search(r"^(import|from) \w", text, re.M)) and "<<" not in text


def import_script(tree: PatchedTree, script: Path, options: Options) -> Change:
    prefix = sandbox.confinement() if options.confined else []
    given = " ".join([*options.arguments, *options.variables.values()])
    own = belongings(script, given)
    text = decode_saved(own[script.name], script)
    python = is_python(script.name, text)
    if not python:
        own[script.name] = text.replace("\r\n", "\n").encode(errors="surrogateescape")
    helpers = (
        decode_saved(data, name)
        for name, data in own.items()
        if name.endswith((".py", ".sh", ".patch", ".diff"))
    )
    everything = "\n".join([given, text, *helpers])
    failures = []
    with tempfile.TemporaryDirectory(prefix="enginekiln-import-") as scratch:
        stage = Stage(tree, Path(scratch))
        root = _INSIDE if prefix else stage.folder
        home = sandbox.python_home()
        stage.equip(Path("/run/python") if prefix and home != Path("/usr") else home)
        (stage.folder / "repository").mkdir()
        (stage.folder / "repository/python").symlink_to(root / SITE)
        plans = (
            _plan(tree, r, root, text, everything, own, options)
            for r in expectations.readings(tree.source.engine)
        )
        for plan in dict.fromkeys(plans):
            stage.reset()
            shutil.rmtree(stage.folder / "script", ignore_errors=True)
            for name, data in own.items():
                write_file(stage.folder / "script" / name, File(data, executable=True))
            command = [
                str(root / "venv/bin/python3") if python else "bash",
                str(root / "script" / script.name),
                *plan.arguments,
            ]
            outcome = sandbox.run(
                [*prefix, *_mounts(stage, plan), *command] if prefix else command,
                stage.folder if prefix else Path(plan.folder),
                _environment(tree, root, Path("/run/python") if prefix else home)
                | dict(plan.variables),
                options.limits,
            )
            if outcome.code is None:
                raise _failure(
                    script,
                    (
                        f"was stopped after {options.limits.seconds} s. "
                        f"If it needs longer, raise --timeout"
                    ),
                    outcome,
                )
            if outcome.code == 0 and (files := stage.changes(str(script))):
                _show(script, outcome.output)
                return Change(files, _docstring(text) if python else "")
            failures.append(outcome)
    # A reading that found the files has more to say than one that did not.
    outcome = min(
        failures,
        key=lambda o: len(
            re.findall(r"No such file|missing|KeyError|IndexError|unbound|usage", o.output, re.I)
        ),
    )
    if outcome.code:
        raise _failure(
            script,
            (
                f"failed with status {outcome.code} on {tree.source}. Import it on the "
                f"release that it was written for, with its arguments after `--`"
            ),
            outcome,
        )
    raise _failure(
        script,
        (
            f"changed nothing in {tree.source}. Its edits missed "
            f"or are there already, or it only patches a running process"
        ),
        outcome,
    )


def _plan(
    tree: PatchedTree,
    reading: Reading,
    root: Path,
    text: str,
    everything: str,
    own: dict[str, bytes],
    options: Options,
) -> _Run:
    engine = tree.source.engine
    places = {
        "site": str(root / SITE),
        "package": str(root / SITE / engine.package),
        "repository": str(root / "repository"),
        "script": str(root / "script"),
    }

    def expanded(word: str) -> str:
        return re.sub(r"\{(site|package)\}", lambda match: places[match[1]], word)

    arguments = list(map(expanded, options.arguments))
    variables = {}
    if reading.tells:
        told = expectations.variables(everything, engine, reading.means)
        variables = {name: places[kind] for name, kind in told.items()}
        if not arguments and expectations.takes_argument(text):
            arguments = [places[reading.means]]
    variables |= {name: expanded(value) for name, value in options.variables.items()}
    links = expectations.fixed_paths(everything, engine, reading.means, own)
    return _Run(
        tuple(arguments),
        tuple(variables.items()),
        tuple((path, places[kind]) for path, kind in sorted(links.items())),
        places[reading.means if reading.inside else "script"],
    )


def _mounts(stage: Stage, plan: _Run) -> list[str]:
    options = ["--ro-bind", str(stage.folder), str(_INSIDE)]
    for name in (SITE, "script"):
        options += ["--bind", str(stage.folder / name), str(_INSIDE / name)]
    for name in ("bin", "lib", "lib64"):
        options += ["--ro-bind-try", str(sandbox.python_home() / name), f"/run/python/{name}"]
    # `patch -d /` does not follow links, so these are mounts.
    for path, place in plan.links:
        options += ["--bind", str(stage.folder / Path(place).relative_to(_INSIDE)), path]
    return [*options, "--remount-ro", "/", "--chdir", plan.folder, "--"]


def _environment(tree: PatchedTree, root: Path, python_home: Path) -> dict[str, str]:
    return {
        "PATH": f"{root}/venv/bin:/usr/bin:/bin:/usr/sbin:/sbin",
        "HOME": str(root / "script"),
        "LC_ALL": "C.UTF-8",
        "VIRTUAL_ENV": str(root / "venv"),
        "PYTHONPATH": str(root / "guest"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "ENGINEKILN_PACKAGE": f"{tree.source.engine.package} {tree.source.wheel.name.version}",
    } | _python_libraries(python_home)


def _python_libraries(python_home: Path) -> dict[str, str]:
    """A Python with a shared library finds it by an absolute path, which the sandbox lacks."""
    home = sandbox.python_home()
    shared = (
        home != Path("/usr")
        and not (home / "conda-meta").exists()
        and any(home.glob("lib/libpython3*.so.*"))
    )
    return {"LD_LIBRARY_PATH": str(python_home / "lib")} if shared else {}


def _failure(script: Path, cause: str, outcome: sandbox.Outcome) -> InputError:
    # The script's own traceback is its output, not a crash of this program.
    said = outcome.output.replace("Traceback (most recent call last):", "Its call stack:")
    shown = "".join(f"\n  | {line}" for line in said.splitlines()[-40:])
    return InputError(
        f"{script} {cause}." + (f" It said:{shown}" if shown else " It said nothing.")
    )


def _show(script: Path, output: str) -> None:
    lines = output.splitlines()
    for line in lines[-40:]:
        print(f"  | {line}", file=sys.stderr)
    for line in filter(_PARTIAL.search, lines):
        warn(f"{script} may have run only in part: {line.strip()}")


def _docstring(text: str) -> str:
    try:
        return ast.get_docstring(ast.parse(text)) or ""
    except (SyntaxError, ValueError):
        return ""
