"""The steps that list each JIT module's sources for the graph, and refuse a module that fails."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.lanes.target import Target
from enginekiln.steps.prebuilt.generators import generate

LISTING, CHECKED = "listing.json", "checked"


class Listed(NamedTuple):
    """What the graph must know about a module. The fields are those of `generators.Generated`."""

    library: str
    key: str
    sources: list[str]
    fault: str
    is_unknown: bool


class Listing(NamedTuple):
    """Some modules of a package, on one architecture."""

    modules: dict[str, Listed]
    read: list[str]  # The package's files whose contents this depends on.

    @classmethod
    def load(cls, path: Path) -> "Listing":
        modules, read = json.loads(path.read_bytes())
        return cls({name: Listed(*fields) for name, fields in modules.items()}, read)


def list_modules(
    *, package: str, unpacked: Path, names: Sequence[str], target: Target, out: Path
) -> None:
    """Write the library and the sources of each module, or why it cannot be prebuilt.

    This runs only while the graph is made, where all architectures use one `unpacked` in turn.
    """
    generation = generate(package, unpacked.resolve(), names, target)
    modules = {
        name: Listed(each.library, each.key, list(each.commands), each.fault, each.is_unknown)
        for name, each in generation.modules.items()
    }
    (out / LISTING).write_text(json.dumps(Listing(modules, generation.read)))


def refuse(*, message: str, unless: Sequence[str] = (), target: Target, out: Path) -> None:
    """Fail with the message, unless the build is for one of the architectures `unless`.

    This is a step because Bazel makes the graph for all architectures, and builds only some.
    """
    if not any(str(arch) in unless for arch in target.archs):
        raise InputError(message)
    (out / CHECKED).touch()
