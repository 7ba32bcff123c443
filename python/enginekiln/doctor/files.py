"""Checks that an engine's installed files are its wheel's, and that Python will load them."""

import _imp
import base64
import os
import re
from collections.abc import Collection, Iterator
from itertools import islice, product, takewhile
from pathlib import Path, PurePosixPath

from enginekiln.base.derived import sha256_of
from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.wheels.manifest import Manifest

_MAX_FINDINGS = 20
_DIGEST_LENGTH = 50  # "sha256=" and 43 characters of base64.
_UNCHECKED_HASH = 1  # The flags of bytecode that Python runs with no look at its source (PEP 552).
_PYTHON_3_11 = 3495  # The magic number of its bytecode. Earlier versions hash sources differently.


def reinstall_command(name: str) -> str:
    return f"pip install --force-reinstall --no-deps <the {name} wheel that enginekiln built>"


def _sha256(path: Path) -> str | None:
    try:
        return sha256_of(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def _recorded_hashes(engine: Installed) -> dict[str, str | None]:
    """Read the hash of each file in the package's folder from its RECORD."""
    return {
        path: base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=").hex()
        for path, digest in engine.record.items()
        if len(digest) == _DIGEST_LENGTH and path.startswith(f"{engine.folder.name}/")
    }


def _module_suffixes(environment: Environment) -> list[str]:
    """List the suffixes that a module's file can have, in the order in which Python tries them."""
    native = f".{environment.bytecode_tag}-{os.uname().machine}-linux-gnu.so"
    files = [native, ".abi3.so", ".so", ".py", ".pyc"]
    return [f"/__init__{suffix}" for suffix in files] + files


def _shadowed_modules(
    environment: Environment, site: Path, present: Collection[str]
) -> Iterator[str]:
    """Describe each stray file that Python would import in place of one of the wheel's modules."""
    suffixes = _module_suffixes(environment)
    modules = {re.sub(r"(/__init__)?(\.py|(\.[\w-]+)?\.so)$", "", path) for path in present}
    modules -= set(present)
    modules |= {str(parent) for name in modules for parent in PurePosixPath(name).parents[:-1]}
    for module in sorted(modules):
        files = (module + suffix for suffix in suffixes)
        first = next((path for path in files if path in present or os.path.isfile(site / path)), "")
        if first and first not in present:
            yield f"{site / first} is not from the wheel, and hides its {module.replace('/', '.')}"


def _stale_bytecode(environment: Environment, source: Path) -> Path | None:
    """Find bytecode from another version of `source`, of the kind that Python does not check."""
    for cached in sorted(
        source.parent.glob(f"__pycache__/{source.stem}.{environment.bytecode_tag}*.pyc")
    ):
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
    """Report whatever would make Python run other code than the wheel's."""
    earlier = takewhile(lambda f: Path(f).resolve() != engine.site.resolve(), environment.path)
    tops = {path.partition("/")[0].removesuffix(".py") for path in present}
    for folder, top in product(earlier, sorted(filter(str.isidentifier, tops))):
        found = (Path(folder, top + suffix) for suffix in _module_suffixes(environment))
        if file := next(filter(os.path.isfile, found), None):
            first = file.parent if file.name.startswith("__init__.") else file
            name = engine.name if top == engine.folder.name else top
            fix = "remove it, or take the folder that holds it off PYTHONPATH"
            if first.resolve() != (engine.site / first.name).resolve():
                yield Finding("error", "files", f"{first} hides the installed {name}", fix)
    for problem in islice(_shadowed_modules(environment, engine.site, present), _MAX_FINDINGS):
        fix = "remove it; pip leaves files that it did not install"
        yield Finding("error", "files", problem, fix)
    for source in (engine.site / path for path in changed if path.endswith(".py")):
        if os.path.isfile(source) and (cached := _stale_bytecode(environment, source)):
            problem = f"{cached} is from another {source.name}, and Python runs it unchecked"
            yield Finding("error", "files", problem, "remove it")


def check_files(
    environment: Environment, engine: Installed, manifest: Manifest
) -> Iterator[Finding]:
    """Compare each installed file with the hash in the wheel's manifest or RECORD."""
    changed = {file.path: file for file in manifest.changed_files}
    expected = _recorded_hashes(engine) | {path: file.sha256 for path, file in changed.items()}
    present = {path for path, sha256 in expected.items() if sha256}
    yield from _check_imports(environment, engine, present, changed)
    problems = []
    for path, sha256 in sorted(expected.items(), key=lambda item: item[0] not in changed):
        if (found := _sha256(engine.site / path)) == sha256:
            continue
        patches = ", ".join(patch.name for patch in manifest.patches if path in patch.files)
        if path in changed and found == changed[path].upstream_sha256:
            state = "is as upstream has it again" + (f", without {patches}" if patches else "")
        else:
            state = "was edited after it was installed" if found else "is missing"
        problems.append(f"{path} {state}")
    fix = f"{reinstall_command(engine.name)}. "
    fix += "To keep an edit, make it a patch with `enginekiln import`"
    yield from (Finding("error", "files", problem, fix) for problem in problems[:_MAX_FINDINGS])
    if len(problems) > _MAX_FINDINGS:
        yield Finding("error", "files", f"{len(problems) - _MAX_FINDINGS} more files differ", fix)
