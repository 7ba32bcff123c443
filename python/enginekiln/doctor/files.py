"""An installed engine's files against its manifest and its RECORD."""

import _imp
import base64
import csv
import hashlib
import os
import re
from collections.abc import Collection, Iterator
from itertools import islice, product, takewhile
from pathlib import Path, PurePosixPath

from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.wheels.manifest import Manifest

_SHOWN = 20
_UNCHECKED_HASH = 1  # A flag of bytecode (PEP 552).
_PYTHON_3_11 = 3495  # Its magic number. Earlier ones hash sources in another way.


def reinstall(name: str) -> str:
    return f"pip install --force-reinstall --no-deps <the {name} wheel that enginekiln built>"


def _sha256(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def _recorded(engine: Installed) -> dict[str, str | None]:
    # Not `Distribution.files`: from Python 3.12 on it leaves out missing files, which we report.
    rows = csv.reader((engine.distribution.read_text("RECORD") or "").splitlines())
    return {
        row[0]: base64.urlsafe_b64decode(row[1].removeprefix("sha256=") + "=").hex()
        for row in rows
        if len(row) == 3 and len(row[1]) == 50 and row[0].startswith(f"{engine.folder.name}/")
    }


def _endings(environment: Environment) -> list[str]:
    """Of a module's files, in the order in which that Python prefers them."""
    tag = "".join(environment.version.split(".")[:2])
    files = [f".cpython-{tag}-{os.uname().machine}-linux-gnu.so", ".abi3.so", ".so", ".py", ".pyc"]
    return [f"/__init__{ending}" for ending in files] + files


def _hidden(environment: Environment, site: Path, present: Collection[str]) -> Iterator[str]:
    """Where Python would import something else than the wheel's module."""
    endings = _endings(environment)
    modules = {re.sub(r"(/__init__)?(\.py|(\.[\w-]+)?\.so)$", "", path) for path in present}
    modules -= set(present)
    modules |= {str(parent) for name in modules for parent in PurePosixPath(name).parents[:-1]}
    for module in sorted(modules):
        files = (module + ending for ending in endings)
        first = next((path for path in files if path in present or os.path.isfile(site / path)), "")
        if first and first not in present:
            yield f"{site / first} is not from the wheel, and hides its {module.replace('/', '.')}"


def _stale_bytecode(environment: Environment, source: Path) -> Path | None:
    """Python compares other kinds of bytecode with their source itself."""
    tag = "".join(environment.version.split(".")[:2])
    for cached in sorted(source.parent.glob(f"__pycache__/{source.stem}.cpython-{tag}*.pyc")):
        head = cached.read_bytes()[:16]
        version, key, flags = (int.from_bytes(b, "little") for b in (head[:2], head[:4], head[4:8]))
        is_trusted = flags == _UNCHECKED_HASH and version >= _PYTHON_3_11
        # `importlib.util.source_hash` knows only the key of the Python that runs it.
        if is_trusted and head[8:] != _imp.source_hash(key, source.read_bytes()):
            return cached
    return None


def _check_imports(
    environment: Environment, engine: Installed, present: set[str], changed: Collection[str]
) -> Iterator[Finding]:
    earlier = takewhile(lambda f: Path(f).resolve() != engine.site.resolve(), environment.path)
    tops = {path.partition("/")[0].removesuffix(".py") for path in present}
    for folder, top in product(earlier, sorted(filter(str.isidentifier, tops))):
        found = (Path(folder, top + ending) for ending in _endings(environment))
        if file := next(filter(os.path.isfile, found), None):
            first = file.parent if file.name.startswith("__init__.") else file
            name = engine.name if top == engine.folder.name else top
            fix = "remove it, or take the folder that holds it off PYTHONPATH"
            if first.resolve() != (engine.site / first.name).resolve():
                yield Finding("error", "files", f"{first} hides the installed {name}", fix)
    for problem in islice(_hidden(environment, engine.site, present), _SHOWN):
        yield Finding(
            "error", "files", problem, "remove it; pip leaves files that it did not install"
        )
    for source in (engine.site / path for path in changed if path.endswith(".py")):
        if os.path.isfile(source) and (cached := _stale_bytecode(environment, source)):
            problem = f"{cached} is from another {source.name}, and Python runs it unchecked"
            yield Finding("error", "files", problem, "remove it")


def check_files(environment: Environment, engine: Installed, built: Manifest) -> Iterator[Finding]:
    changed = {file.path: file for file in built.changed_files}
    expected = _recorded(engine) | {path: file.sha256 for path, file in changed.items()}
    present = {path for path, sha256 in expected.items() if sha256}
    yield from _check_imports(environment, engine, present, changed)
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
