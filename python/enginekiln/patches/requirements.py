"""Works out how a series, or a lane's overrides, change a wheel's Requires-Dist lines."""

import posixpath
import re
from collections.abc import Iterator, Mapping

import tomllib
from packaging.requirements import InvalidRequirement, Requirement

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved
from enginekiln.fetch.pin import canonical_name
from enginekiln.patches.patching import PatchedTree
from enginekiln.wheels.manifest import Requirements
from enginekiln.wheels.wheel import Wheel

# The files that list a package's requirements, unless its `Engine` names others.
_DEFAULT_FILES = ("requirements.txt", "pyproject.toml", "python/pyproject.toml")


def listed(tree: PatchedTree, read: set[str]) -> Requirements:
    """Return the requirements in a tree's files by package. Add the files' paths to `read`."""
    found: Requirements = {}
    for path in tree.source.engine.requirements or _DEFAULT_FILES:
        for need in _read_requirements(tree, path, read):
            found.setdefault(canonical_name(need.name), []).append(str(need))
    return found


def _read_requirements(tree: PatchedTree, path: str, read: set[str]) -> Iterator[Requirement]:
    if path in read or not (file := tree.get(path)):
        return
    read.add(path)
    for number, line in enumerate(_lines(path, decode_saved(file.data, path)), 1):
        text = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"-r +(\S+)", text):
            other = posixpath.normpath(posixpath.join(posixpath.dirname(path), included[1]))
            if not tree.get(other):
                raise InputError(f"{path}:{number} includes {other}, which is not there. Add it.")
            yield from _read_requirements(tree, other, read)
        elif text and not text.startswith("--"):
            try:
                yield Requirement(text)
            except InvalidRequirement:
                raise InputError(
                    f"{path}:{number}: {text!r} is no requirement. Write it like numpy>=2"
                ) from None


def _lines(path: str, text: str) -> list[str]:
    if not path.endswith(".toml"):
        return text.splitlines()
    try:
        return list(tomllib.loads(text).get("project", {}).get("dependencies", []))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is malformed: {error}. Correct it.") from None


def changes(tree: PatchedTree, earlier: PatchedTree | None = None) -> Requirements:
    """Return the new lines of each package whose requirements changed; none if it was removed.

    The tree is compared with `earlier`, or else with the unpatched tree.
    """
    before, after = listed(earlier or PatchedTree(tree.source), set()), listed(tree, set())
    shipped = tree.source.wheel.header_values("METADATA", "Requires-Dist")
    # Upstream's packaging leaves some out of the wheel, such as packages that no index has.
    dropped = before.keys() - {canonical_name(Requirement(text).name) for text in shipped}
    names = sorted({*before, *after} - dropped)
    return {name: after.get(name, []) for name in names if before.get(name) != after.get(name)}


def needs_of(wheel: Wheel) -> list[Requirement]:
    """Return a wheel's requirements, without those of its extras."""
    needs = map(Requirement, wheel.header_values("METADATA", "Requires-Dist"))
    return [need for need in needs if "extra" not in str(need.marker)]


def applies(need: Requirement, python: str, cpu: str, extra: str = "") -> bool:
    """Say whether a requirement's marker holds for this Python, CPU and extra."""
    facts = {"python_version": python, "platform_machine": cpu, "extra": extra}
    return not need.marker or need.marker.evaluate(facts)


def with_extras(name: str, needs: list[Requirement]) -> str:
    """Format a package's name with all the extras that `needs` ask of it, as in `a[b,c]`."""
    extras = {extra for need in needs if canonical_name(need.name) == name for extra in need.extras}
    return f"{name}[{','.join(sorted(extras))}]" if extras else name


def chosen(wheel: Wheel, packages: Mapping[str, str | None], adds: bool) -> Requirements:
    """Return the Requires-Dist lines for a lane's overrides.

    A package that the wheel does not yet require is included only with `adds`.
    """
    needs = needs_of(wheel)
    known = {canonical_name(need.name) for need in needs}
    return {
        name: [f"{with_extras(name, needs)}=={version}"] if version else []
        for name, version in sorted(packages.items())
        if name in known or (adds and version)
    }
