"""Passes a step's structured arguments from a repository rule to an action, as text or files."""

# An action imports without bytecode, so it loads only the types that it is given.
# ruff: noqa: PLC0415

import json
from pathlib import Path
from typing import TYPE_CHECKING

from enginekiln.base.text import decode, encode
from enginekiln.gpu.arch import format_archs, parse_archs
from enginekiln.lanes.target import Target

if TYPE_CHECKING:
    from enginekiln.lanes.lane import Lane, Release
    from enginekiln.patches.series import Patch


def format_target(target: Target) -> str:
    """Write a target as `x86_64/3.12/13.0/sm89,sm120/2.35`."""
    archs = format_archs(target.archs)
    return "/".join([target.cpu, target.python, target.cuda, archs, target.newer_glibc])


def render(record: "Lane | Release | Patch") -> bytes:
    """Return the file that `read` turns back into the record. Its paths are the workspace's."""
    from enginekiln.lanes.lane import Lane, Release

    fields: dict[str, object]
    if isinstance(record, Lane):
        fields = {"path": str(record.path), "lock": record.fields()}
    elif isinstance(record, Release):
        fields = record.fields()
    else:
        fields = {"source": record.source, "text": decode(Path(record.source).read_bytes())}
    return json.dumps(fields).encode()


def read(kind: type, text: str) -> object:
    """Read a `Target` from its text, or a `Patch`, `Lane` or `Release` from the file at `text`."""
    if kind is Target:
        cpu, python, cuda, archs, glibc = text.split("/")
        return Target(cpu, python, cuda, parse_archs(archs) if archs else (), glibc)
    fields = json.loads(Path(text).read_bytes())
    if kind.__name__ == "Patch":
        from enginekiln.patches.diff_reader import read_diff

        source = fields["source"]
        return kind(Path(source).name, source, read_diff(encode(fields["text"]), source))
    from enginekiln.lanes.lane import Lane, Release

    if kind is Lane:
        return Lane.from_fields(Path(fields["path"]), fields["lock"])
    return Release.from_fields(fields)
