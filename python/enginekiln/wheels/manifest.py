"""What a built wheel says about itself, in its dist-info folder."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.gpu.arch import Archs, format_archs, parse_archs

FILE = "enginekiln.json"
# In the name of upstream's library, where recompiled sources are joined to it.
KEPT = ".kept-"
# For each package whose requirement a series changes, the new lines of Requires-Dist.
Requirements = dict[str, list[str]]
# A lane's own choices for its runtime: each package's version, or None if it is removed.
Packages = dict[str, str | None]


def packages_suffix(packages: Packages) -> str:
    """Ends a wheel's version, so that pip sees other requirements as another wheel."""
    digest = hashlib.sha256(repr(sorted(packages.items())).encode()).hexdigest()
    return f".r{digest[:8]}" if packages else ""


class Upstream(NamedTuple):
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
    """How changed sources got into an extension."""

    extension: str
    way: str  # "joined" to upstream's binary, or compiled "whole".
    reason: str  # For the latter.
    sources: list[str]  # Those that are compiled.
    removed: list[str]
    cutlass: str = ""  # The version that any of them read.

    def only(self, paths: Collection[str]) -> "Rebuilt":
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
    patch_set: str
    upstream: list[Upstream]
    patches: list[AppliedPatch]
    changed_files: list[ChangedFile]
    requirements: Requirements | None = None
    packages: Packages | None = None
    rebuilt: list[Rebuilt] | None = None

    @property
    def version(self) -> str:
        joint = "." if "+" in self.upstream_version else "+"
        return f"{self.upstream_version}{joint}{format_archs(self.archs, '.')}.{self.patch_set}"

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
        rebuilt = [item._asdict() for item in self.rebuilt or ()] or None
        optional = {
            "requirements": self.requirements,
            "packages": self.packages,
            "rebuilt": rebuilt,
        }
        return {
            "name": self.name,
            "upstream_version": self.upstream_version,
            "arch": format_archs(self.archs),
            "patch_set": self.patch_set,
            "upstream": [item._asdict() for item in self.upstream],
            "patches": [item._asdict() for item in self.patches],
            "changed_files": [item._asdict() for item in self.changed_files],
            **{key: value for key, value in optional.items() if value is not None},
        }

    def render(self) -> bytes:
        return document.render(self.fields())
