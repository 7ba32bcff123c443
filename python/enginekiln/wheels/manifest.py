"""Defines the manifest, `enginekiln.json`, which says how a wheel differs from upstream's."""

import hashlib
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.gpu.arch import Archs, format_archs, parse_archs

FILE = "enginekiln.json"
# Marks the file name of upstream's original library, when a small recompiled one is linked to it.
KEPT = ".kept-"
# For each package whose requirement a series changes, the new lines of Requires-Dist.
Requirements = dict[str, list[str]]
# A lane's overrides of its runtime: each package's version, or None if it is removed.
Packages = dict[str, str | None]


def packages_suffix(packages: Packages) -> str:
    """Return a suffix for a wheel's version, so that pip sees changed overrides as new."""
    digest = hashlib.sha256(repr(sorted(packages.items())).encode()).hexdigest()
    return f".r{digest[:8]}" if packages else ""


def built_version(upstream_version: str, archs: Archs, label: str) -> str:
    """Return a built wheel's version, such as `0.28.0+sm120.p0123456789`."""
    separator = "." if "+" in upstream_version else "+"
    return f"{upstream_version}{separator}{format_archs(archs, '.')}.{label}"


def is_as_built(path: Path) -> bool:
    """Say whether a file is a wheel that enginekiln built, and that nothing has repacked since.

    We date every member to the first day of 1980, and other tools give it the time of its file.
    """
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as wheel:
        has_manifest = any(name.endswith(f".dist-info/{FILE}") for name in wheel.namelist())
        dates = {member.date_time for member in wheel.infolist()}
        return has_manifest and dates == {(1980, 1, 1, 0, 0, 0)} and not path.is_symlink()
    return False


class Upstream(NamedTuple):
    """A file that the wheel was made from."""

    file: str
    sha256: str


class AppliedPatch(NamedTuple):
    name: str
    subject: str
    sha256: str
    files: list[str]


class ChangedFile(NamedTuple):
    path: str
    origin: str  # "patched", "pruned", "compiled", "kept" or "guard".
    sha256: str | None  # None for a deleted file.
    upstream_sha256: str | None  # None for a new one.


class Rebuilt(NamedTuple):
    """How changed C++ or CUDA sources were compiled into an extension."""

    extension: str
    way: str  # "joined" to upstream's binary, or compiled "whole".
    reason: str  # Why it is compiled whole.
    sources: list[str]  # The source files that are compiled.
    removed: list[str]
    cutlass: str = ""  # The version of CUTLASS, if any of those sources includes it.

    def only(self, paths: Collection[str]) -> "Rebuilt":
        """Return a copy that lists only those sources that are among `paths`."""
        sources, removed = ([p for p in own if p in paths] for own in (self.sources, self.removed))
        return self._replace(sources=sources, removed=removed)

    def __str__(self) -> str:
        if self.way == "whole":
            return f"{self.extension} is compiled whole, because {self.reason}"
        count = len(self.sources)
        removed = f", without {', '.join(self.removed)}" * bool(self.removed)
        compiled = "1 source is" if count == 1 else f"{count} sources are"
        return f"{compiled} compiled, and joined to upstream's {self.extension}{removed}"


class Manifest(NamedTuple):
    name: str
    upstream_version: str
    archs: Archs
    patch_set: str  # The last part of the version: a hash of the patches, or "stock".
    upstream: list[Upstream]
    patches: list[AppliedPatch]
    changed_files: list[ChangedFile]
    requirements: Requirements | None = None
    packages: Packages | None = None
    rebuilt: list[Rebuilt] | None = None

    @property
    def version(self) -> str:
        """The built wheel's version."""
        return built_version(self.upstream_version, self.archs, self.patch_set)

    @classmethod
    def parse(cls, data: bytes | bytearray, source: str) -> "Manifest":
        def build(fields: document.Fields) -> Manifest:
            return cls(
                fields["name"],
                fields["upstream_version"],
                parse_archs(fields["arch"]),
                fields["patch_set"],
                [Upstream(**item) for item in fields["upstream"]],
                [AppliedPatch(**item) for item in fields["patches"]],
                [ChangedFile(**item) for item in fields["changed_files"]],
                fields.get("requirements"),
                fields.get("packages"),
                [Rebuilt(**item) for item in fields.get("rebuilt", [])] or None,
            )

        return document.parse(bytes(data), source, build)

    def fields(self) -> dict[str, object]:
        fields = {
            "name": self.name,
            "upstream_version": self.upstream_version,
            "arch": format_archs(self.archs),
            "patch_set": self.patch_set,
            "upstream": [item._asdict() for item in self.upstream],
            "patches": [item._asdict() for item in self.patches],
            "changed_files": [item._asdict() for item in self.changed_files],
            "requirements": self.requirements,
            "packages": self.packages,
            "rebuilt": [item._asdict() for item in self.rebuilt or ()] or None,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def render(self) -> bytes:
        return document.render(self.fields())
