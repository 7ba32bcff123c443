"""What a built wheel says about itself, in its dist-info folder."""

import hashlib
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.gpu.arch import Archs, parse_archs, spelled

FILE = "enginekiln.json"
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
    origin: str  # "patched", "pruned", "compiled" or "guard".
    sha256: str | None  # None for a deleted file.
    upstream_sha256: str | None  # None for a new one.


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

    @property
    def version(self) -> str:
        joint = "." if "+" in self.upstream_version else "+"
        return f"{self.upstream_version}{joint}{spelled(self.archs, '.')}.{self.patch_set}"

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
            )

        return document.parse(bytes(data), source, build)

    def fields(self) -> dict[str, object]:
        optional = {"requirements": self.requirements, "packages": self.packages}
        return {
            "name": self.name,
            "upstream_version": self.upstream_version,
            "arch": spelled(self.archs),
            "patch_set": self.patch_set,
            "upstream": [item._asdict() for item in self.upstream],
            "patches": [item._asdict() for item in self.patches],
            "changed_files": [item._asdict() for item in self.changed_files],
            **{key: value for key, value in optional.items() if value is not None},
        }

    def render(self) -> bytes:
        return document.render(self.fields())
