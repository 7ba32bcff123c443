"""An installed engine's files against its manifest and its RECORD."""

import base64
import csv
import hashlib
from collections.abc import Iterator
from pathlib import Path

from enginekiln.commands.doctor.environment import Environment, Installed
from enginekiln.commands.doctor.finding import Finding
from enginekiln.engines import ENGINES
from enginekiln.wheels.manifest import Manifest

_SHOWN = 20


def reinstall(name: str) -> str:
    return f"pip install --force-reinstall --no-deps <the {name} wheel that enginekiln built>"


def _sha256(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def _recorded(engine: Installed) -> dict[str, str | None]:
    rows = csv.reader((engine.distribution.read_text("RECORD") or "").splitlines())
    return {
        row[0]: base64.urlsafe_b64decode(row[1].removeprefix("sha256=") + "=").hex()
        for row in rows
        if len(row) == 3
        and len(row[1]) == 50
        and row[0].startswith(f"{ENGINES[engine.name].package}/")
    }


def check_files(environment: Environment, engine: Installed, built: Manifest) -> Iterator[Finding]:
    package = ENGINES[engine.name].package
    inits = (Path(folder, package, "__init__.py") for folder in environment.path)
    first = next((init.parent for init in inits if init.exists()), None)
    if first and first.resolve() != (engine.site / package).resolve():
        fix = "remove that folder, or take its parent off PYTHONPATH"
        yield Finding("error", "files", f"{first} hides the installed {engine.name}", fix)
    changed = {file.path: file for file in built.changed_files}
    expected = _recorded(engine) | {path: file.sha256 for path, file in changed.items()}
    problems = []
    for path, sha256 in sorted(expected.items(), key=lambda item: item[0] not in changed):
        if (found := _sha256(engine.site / path)) == sha256:
            continue
        patches = ", ".join(patch.name for patch in built.patches if path in patch.files)
        if path in changed and found == changed[path].upstream_sha256:
            problems.append(
                f"{path} is as upstream has it again" + (f", without {patches}" if patches else "")
            )
        else:
            problems.append(
                f"{path} was edited after it was installed" if found else f"{path} is missing"
            )
    fix = f"{reinstall(engine.name)}. To keep an edit, make it a patch with `enginekiln import`"
    yield from (Finding("error", "files", problem, fix) for problem in problems[:_SHOWN])
    if len(problems) > _SHOWN:
        yield Finding("error", "files", f"{len(problems) - _SHOWN} more files differ", fix)
