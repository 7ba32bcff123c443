"""What a built wheel says about itself, in its dist-info folder."""

from typing import NamedTuple

from enginekiln.base import document
from enginekiln.gpu.arch import Arch, parse_arch

FILE = "enginekiln.json"
# For each package whose requirement a series changes, the new lines of Requires-Dist.
Requirements = dict[str, list[str]]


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
    arch: Arch
    patch_set: str
    upstream: list[Upstream]
    patches: list[AppliedPatch]
    changed_files: list[ChangedFile]
    requirements: Requirements | None = None

    @property
    def version(self) -> str:
        joint = "." if "+" in self.upstream_version else "+"
        return f"{self.upstream_version}{joint}{self.arch}.{self.patch_set}"

    @classmethod
    def parse(cls, data: bytes | bytearray, source: str) -> "Manifest":
        def build(fields: document.Fields) -> Manifest:
            return cls(
                fields["name"],
                fields["upstream_version"],
                parse_arch(fields["arch"]),
                fields["patch_set"],
                [Upstream(**item) for item in fields["upstream"]],
                [AppliedPatch(**item) for item in fields["patches"]],
                [ChangedFile(**item) for item in fields["changed_files"]],
                fields.get("requirements"),
            )

        return document.parse(bytes(data), source, build)

    def fields(self) -> dict[str, object]:
        return {key: value for key, value in self._asdict().items() if value is not None} | {
            "arch": str(self.arch),
            "upstream": [item._asdict() for item in self.upstream],
            "patches": [item._asdict() for item in self.patches],
            "changed_files": [item._asdict() for item in self.changed_files],
        }

    def render(self) -> bytes:
        return document.render(self.fields())
