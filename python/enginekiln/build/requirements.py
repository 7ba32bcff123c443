"""What a series changes in a wheel's requirements, and whether a lock meets that."""

import posixpath
import re
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved
from enginekiln.fetch.pin import canonical_name
from enginekiln.lanes.lane import Lane
from enginekiln.patches.patching import PatchedTree
from enginekiln.wheels.manifest import Requirements


def listed(tree: PatchedTree, read: set[str]) -> Requirements:
    """By package. `read` gains the files that count."""
    found: Requirements = {}
    for path in tree.source.engine.requirements:
        for need in _needs(tree, path, read):
            found.setdefault(canonical_name(need.name), []).append(str(need))
    return found


def _needs(tree: PatchedTree, path: str, read: set[str]) -> Iterator[Requirement]:
    if path in read or not (file := tree.get(path)):
        return
    read.add(path)
    for number, line in enumerate(decode_saved(file.data, path).splitlines(), 1):
        text = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"-r +(\S+)", text):
            other = posixpath.normpath(posixpath.join(posixpath.dirname(path), included[1]))
            if not tree.get(other):
                raise InputError(f"{path}:{number} includes {other}, which is not there. Add it.")
            yield from _needs(tree, other, read)
        elif text and not text.startswith("--"):
            try:
                yield Requirement(text)
            except InvalidRequirement:
                raise InputError(
                    f"{path}:{number}: {text!r} is no requirement. Write it like numpy>=2"
                ) from None


def changes(tree: PatchedTree) -> Requirements:
    """Each changed package's new lines; none for one that is no longer required."""
    before, after = listed(PatchedTree(tree.source), set()), listed(tree, set())
    shipped = tree.source.wheel.header_values("METADATA", "Requires-Dist")
    # Upstream's packaging drops some, such as those that no index has.
    dropped = before.keys() - {canonical_name(Requirement(text).name) for text in shipped}
    names = sorted({*before, *after} - dropped)
    return {name: after.get(name, []) for name in names if before.get(name) != after.get(name)}


def require_locked(changed: Requirements, lane: Lane) -> None:
    facts = {"python_version": lane.python, "platform_machine": lane.cpu, "extra": ""}
    for name, lines in changed.items():
        for need in map(Requirement, lines):
            pin = lane.pin_of(name)
            met = pin and need.specifier.contains(pin.version, prereleases=True)
            if not met and (not need.marker or need.marker.evaluate(facts)):
                raise InputError(
                    f"a patch requires {need}, and {lane.path} locks "
                    f"{f'{name} {pin.version}' if pin else 'no such package'}. "
                    f"Lock it anew with `enginekiln pin {lane.name} {lane.name}`."
                )
