"""Detects copied files that were made for another release, and would undo upstream's work."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.lanes.releases import cached_releases, named_file
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.wheels.wheel import Wheel

_DEFINITION = re.compile(rb"^\s*(?:async def|def|class) (\w+)", re.M)
_MANY_LINES = 30


class Signs(NamedTuple):
    """The evidence that files were made for another release, one sentence each."""

    certain: list[str]
    likely: list[str]  # A deliberate change could give these too.


def distance(one: bytes, other: bytes) -> int:
    """Count the lines that only one of two files has."""
    first, second = Counter(one.splitlines()), Counter(other.splitlines())
    return (first - second).total() + (second - first).total()


def signs_of_another_release(tree: PatchedTree, files: Files) -> Signs:
    """Compare whole replacement files with the tree's files, and with other cached releases."""
    after = {path: file.data for path, file in files.items() if file}
    before = {path: file.data if (file := tree.get(path)) else b"" for path in after}
    certain, likely = list(_nearer_releases(tree, before, after)), []
    for path, new in after.items():
        old = before[path]
        lost = sorted(set(_DEFINITION.findall(old)) - set(_DEFINITION.findall(new)))
        removed = (Counter(old.splitlines()) - Counter(new.splitlines())).total()
        if lost:
            likely.append(f"{path} removes {b', '.join(lost[:5]).decode()}")
        elif removed > _MANY_LINES:
            likely.append(f"{path} removes {removed} of upstream's lines")
    return Signs(certain, likely)


def another_release_error(subject: object, tree: PatchedTree, signs: list[str]) -> InputError:
    """Return the error for files that are certain to be made for another release."""
    return InputError(
        f"{subject} was made for another release than {tree.source}:"
        + "".join(f"\n  {sign}" for sign in signs[:10])
        + "\nImport it on its own release, then upgrade. Or add --force."
    )


def _nearer_releases(
    tree: PatchedTree, old: dict[str, bytes], new: dict[str, bytes]
) -> Iterator[str]:
    """Describe each cached release from which the new files differ less than from this one."""
    for release in cached_releases(tree.source.engine):
        with Wheel(named_file(release.wheel)) as wheel:
            shared = [path for path in new if path in wheel and path in tree.source.wheel]
            here = sum(distance(old[path], new[path]) for path in shared)
            there = sum(distance(bytes(wheel.read(path)), new[path]) for path in shared)
        if there < here and release.wheel.version != tree.source.wheel.name.version:
            yield f"it differs from {release} in {there} lines, and from this one in {here}"
