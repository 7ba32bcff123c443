"""Reads and writes wheels: their file names, their RECORD, and the metadata that names them.

RECORD is plain `csv` here. With PyPA's `installer`, vLLM's 6,620 rows took 51 ms in place of 26,
and importing it took 60 ms more, which every edit of a patch would pay.
"""

import base64
import csv
import hashlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.wheels.archive import Archive, Member, write_archive

_SHA256 = re.compile(r"sha256=[\w-]{43}")


class WheelName(NamedTuple):
    """The parts of a wheel's file name."""

    distribution: str
    version: str
    suffix: str  # The optional build tag, and the three compatibility tags.

    @classmethod
    def parse(cls, file_name: str) -> "WheelName":
        match = re.fullmatch(r"([^-]+)-([^-]+)-((?:[^-]+-){2,3}[^-]+)\.whl", file_name)
        if not match:
            raise InputError(f"{file_name} is not named like a wheel. Restore its original name.")
        return cls(*match.groups())

    @property
    def tags(self) -> list[str]:
        parts = (part.split(".") for part in self.suffix.split("-")[-3:])
        return sorted(map("-".join, itertools.product(*parts)))

    @property
    def dist_info(self) -> str:
        return f"{self.distribution}-{self.version}.dist-info"

    def __str__(self) -> str:
        return "-".join(self) + ".whl"


class Row(NamedTuple):
    """The hash and size of a file, as RECORD writes them."""

    digest: str
    size: str

    @classmethod
    def of(cls, data: bytes | bytearray) -> "Row":
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
        return cls(f"sha256={digest.decode()}", str(len(data)))

    @property
    def sha256(self) -> str:
        return base64.urlsafe_b64decode(self.digest.removeprefix("sha256=") + "=").hex()


class Recorded(NamedTuple):
    """A member of a wheel, with its row for RECORD."""

    member: Member
    row: Row

    @classmethod
    def compress(cls, name: str, data: bytes | bytearray, executable: bool = False) -> "Recorded":
        return cls(Member.compress(name, data, executable), Row.of(data))


class Wheel(Archive):
    """An open wheel."""

    @property
    def name(self) -> WheelName:
        return WheelName.parse(self.path.name)

    @cached_property
    def dist_info(self) -> str:
        found = [n for n in self.names if n.endswith(".dist-info/WHEEL") and n.count("/") == 1]
        if len(found) != 1:
            raise InputError(f"{self.path} is not a wheel: it needs exactly one .dist-info folder.")
        return found[0].removesuffix("/WHEEL")

    @cached_property
    def record(self) -> dict[str, Row]:
        text = decode(bytes(self.read(f"{self.dist_info}/RECORD")))
        try:
            rows = filter(None, csv.reader(io.StringIO(text, newline="")))
            return {name: Row(digest, size) for name, digest, size in rows}
        except (ValueError, csv.Error):
            raise InputError(f"{self.path} has a malformed RECORD. Get it again.") from None

    def row(self, name: str) -> Row:
        """Return a member's row from RECORD, or compute one if RECORD has no sha256 for it."""
        row = self.record.get(name)
        return row if row and _SHA256.fullmatch(row.digest) else Row.of(self.read(name))

    def recorded(self, name: str) -> Recorded:
        return Recorded(self.member(name), self.row(name))

    def header_values(self, file: str, key: str) -> list[str]:
        """Return all values of one header in METADATA or WHEEL."""
        headers = _split_headers(self.read(f"{self.dist_info}/{file}"))[0]
        return [value.strip() for value in re.findall(rf"^{key}:(.*)$", headers, re.M | re.I)]


def _split_headers(data: bytes | bytearray) -> tuple[str, str]:
    headers, _, body = decode(bytes(data)).replace("\r\n", "\n").partition("\n\n")
    return headers.rstrip("\n") + "\n", body


def _with_requirements(
    metadata: bytes, pins: Iterable[str], changed: Mapping[str, list[str]]
) -> bytes:
    """Edit the Requires-Dist lines of METADATA.

    Each `name==version` in `pins` moves an exact requirement, and keeps its extras and markers.
    `changed` replaces all of a package's lines, except those that belong to an extra.
    """
    headers, body = _split_headers(metadata)
    for pin in pins:
        name, _, version = pin.partition("==")
        pattern = rf"^(Requires-Dist: *{_name_pattern(name)} *(?:\[.*?\])? *\(? *== *)[\w.!+]+"
        headers = re.sub(pattern, rf"\g<1>{version}", headers, flags=re.M | re.I)
    for name, lines in changed.items():
        pattern = rf"^Requires-Dist: *{_name_pattern(name)}(?![\w.-])(?!.*\bextra *==).*\n"
        headers = re.sub(pattern, "", headers, flags=re.M | re.I)
        headers += "".join(f"Requires-Dist: {line}\n" for line in lines)
    return encode(f"{headers}\n{body}")


def _name_pattern(name: str) -> str:
    """Return a pattern that matches a canonical package name with any separators."""
    return "[-_.]+".join(map(re.escape, name.split("-")))


def _with_header(data: bytes | bytearray, key: str, values: list[str]) -> bytes:
    """Replace all of a header's lines with one line for each value."""
    headers, body = _split_headers(data)
    first, *rest = re.split(rf"^{key}:.*\n", headers, flags=re.M | re.I)
    lines = "".join(f"{key}: {value}\n" for value in values)
    return encode(f"{first}{lines}{''.join(rest)}\n{body}")


def rewrite(
    source: Wheel,
    changes: Mapping[str, Recorded | None],
    path: Path,
    needs: Iterable[str] = (),
    requirements: Mapping[str, list[str]] | None = None,
) -> None:
    """Copy a wheel to `path`, whose name gives the new version and tags.

    `changes` replaces members, or drops them for None. It uses the names in `source`. `needs` and
    `requirements` edit Requires-Dist, as `_with_requirements` describes.
    """
    target, old_info = WheelName.parse(path.name), source.dist_info
    changes = dict(changes)
    metadata, tags = f"{old_info}/METADATA", f"{old_info}/WHEEL"
    versioned = _with_header(source.read(metadata), "Version", [target.version])
    edited = _with_requirements(versioned, needs, requirements or {})
    changes[metadata] = Recorded.compress(metadata, edited)
    changes[tags] = Recorded.compress(tags, _with_header(source.read(tags), "Tag", target.tags))
    # A signature of the old RECORD would be false.
    changes.update({f"{old_info}/RECORD{suffix}": None for suffix in ("", ".jws", ".p7s")})
    old_stem, new_stem = (d.removesuffix("dist-info") for d in (old_info, target.dist_info))

    def files() -> Iterator[Recorded]:
        for name in sorted({*source.names, *changes}, key=lambda n: (n.startswith(old_info), n)):
            file = changes[name] if name in changes else source.recorded(name)
            if file and name.startswith(old_stem):  # The .dist-info and .data folders.
                renamed = file.member._replace(name=new_stem + name.removeprefix(old_stem))
                yield Recorded(renamed, file.row)
            elif file:
                yield file

    write_wheel(path, files())


def write_new_wheel(path: Path, files: Mapping[str, bytes], metadata: str) -> None:
    """Write a wheel that has no upstream, from its files and the text of its METADATA."""
    name = WheelName.parse(path.name)
    tags = (
        f"Wheel-Version: 1.0\nGenerator: enginekiln\nRoot-Is-Purelib: false\nTag: {name.tags[0]}\n"
    )
    described = {f"{name.dist_info}/METADATA": metadata, f"{name.dist_info}/WHEEL": tags}
    members = [*sorted(files.items()), *((n, text.encode()) for n, text in described.items())]
    write_wheel(path, (Recorded.compress(*member) for member in members))


def write_wheel(path: Path, files: Iterable[Recorded]) -> None:
    """Write the files as a wheel, followed by their RECORD."""

    def members() -> Iterator[Member]:
        record = io.StringIO()
        writer = csv.writer(record, lineterminator="\n")
        for file in files:
            writer.writerow((file.member.name, file.row.digest, file.row.size))
            yield file.member
        name = f"{WheelName.parse(path.name).dist_info}/RECORD"
        writer.writerow((name, "", ""))
        # The fastest level, because hashes barely compress and every edit rewrites RECORD.
        yield Member.compress(name, record.getvalue().encode(), level=1)

    write_archive(path, members())
