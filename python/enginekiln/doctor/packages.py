"""Checks the installed packages' versions against a lock, and against what the engine requires."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved
from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.engines import ENGINES
from enginekiln.fetch.pin import canonical_name

# The engine's binaries and kernels are built against these, so any other version is an error.
_CRITICAL = ("torch", "triton", *(name for name, engine in ENGINES.items() if not engine.serves))


def read_requirements(path: Path) -> dict[str, str]:
    """Read the pinned versions from a bundle's requirements.txt, or from the bundle's folder."""
    file = path / "requirements.txt" if path.is_dir() else path
    text = decode_saved(file.read_bytes(), file)
    pins = re.findall(r"^([\w.-]+)(?:\[.*\])?==([\w.+!-]+)", text, re.M)
    if not pins:
        raise InputError(f"{file} pins no package. Give --lock a bundle's requirements.txt.")
    return {canonical_name(name): version for name, version in pins}


def _required(environment: Environment, engine: Installed) -> dict[str, SpecifierSet]:
    """Return the versions of each package that the engine accepts on this Python."""
    facts = {"python_version": environment.short_version, "extra": ""}
    facts["python_full_version"] = environment.version
    needs = {}
    for text in engine.distribution.requires or ():
        with suppress(InvalidRequirement):
            need = Requirement(text)
            if not need.marker or need.marker.evaluate(facts):
                needs[canonical_name(need.name)] = need.specifier
    return needs


def _allows(wanted: SpecifierSet | str, version: str) -> bool:
    try:
        return SpecifierSet(str(wanted)).contains(version, prereleases=True)
    except (InvalidSpecifier, ValueError):
        return str(wanted) == f"=={version}"


def check_packages(
    environment: Environment, engine: Installed, lock: dict[str, str], strict: bool
) -> Iterator[Finding]:
    """Report missing packages and wrong versions.

    Unless `strict` is set, a version that differs from the lock but suits the engine is a warning.
    """
    required, drifted = _required(environment, engine), []
    for name in sorted({*required, *lock}, key=lambda name: (name not in _CRITICAL, name)):
        found = environment.packages.get(name)
        wanted = f"=={lock[name]}" if name in lock else str(required[name])
        built = found and "+" in found.version and found.manifest
        versions = [found.version, *([built.upstream_version] if built else [])] if found else []
        if any(_allows(wanted, version) for version in versions):
            continue
        state = f"{name} {found.version} is installed" if found else f"{name} is not installed"
        broken = name in required and not (found and _allows(required[name], found.version))
        if broken or strict or name in _CRITICAL:
            source = "the lock" if name in lock else engine.name
            fix = f"pip install '{name}{wanted}', or install the bundle's requirements.txt"
            yield Finding("error", "packages", f"{state}, and {source} needs {name}{wanted}", fix)
        else:
            drifted.append(name)
    if drifted:
        problem = f"{len(drifted)} packages are not as locked: {', '.join(drifted[:12])}"
        yield Finding("warning", "packages", problem, "install the bundle's requirements.txt")
