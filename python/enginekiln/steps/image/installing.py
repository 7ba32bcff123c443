"""Installs a wheel into an image's layer, as pip would install it into an environment.

PyPA's `installer` writes RECORD and parses the entry points. It does not place the files, because
it would decompress every member, and a layer can reuse them compressed.
"""

import configparser
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from installer.records import InvalidRecordEntry, RecordEntry
from installer.utils import Scheme as SchemeName
from installer.utils import construct_record_file, parse_entrypoints

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.steps.image.layer import Entry, LayerFiles
from enginekiln.wheels.wheel import Row, Wheel

PREFIX = "opt/enginekiln"
_SITE_SCHEME = SchemeName("purelib")
# installer's own template has three more lines, for Windows, and would change every runtime layer.
_LAUNCHER = """#!/{python}
import sys

from {module} import {imported}

if __name__ == "__main__":
    sys.exit({function}())
"""


class Scheme(NamedTuple):
    """The folders of a Python environment in an image."""

    prefix: str
    site: str
    python: str
    checkout: str | None = None  # The package's own folder, if it is not in `site`.

    @classmethod
    def of(cls, version: str) -> "Scheme":
        """Return the folders of our own Python of this version."""
        site = f"{PREFIX}/lib/python{version}/site-packages"
        return cls(PREFIX, site, f"{PREFIX}/bin/python{version}")

    def place(self, wheel: Wheel, name: str) -> str:
        """Return the path in the image where a member of the wheel is installed."""
        top, _, rest = name.partition("/")
        if self.checkout and top == posixpath.basename(self.checkout):
            return f"{self.checkout}/{rest}"
        if not (top.endswith(".data") and rest):
            return f"{self.site}/{name}"
        kind, _, path = rest.partition("/")
        headers = f"include/{self.site.split('/')[-2]}/{wheel.name.distribution}/"
        if (folder := {"scripts": "bin/", "data": "", "headers": headers}.get(kind)) is not None:
            return posixpath.join(self.prefix, folder + path)
        return f"{self.site}/{path}"

    def places(self, wheel: Wheel) -> dict[str, str]:
        """Map each member to its path in the image, leaving out any bytecode in the wheel."""
        return {n: self.place(wheel, n) for n in wheel.names if "/__pycache__/" not in f"/{n}"}


def unchanged(wheel: Wheel, parent: Wheel) -> set[str]:
    """Return the names of the members that are the same in both wheels."""
    return {
        name
        for name in wheel.names
        if name in parent
        and not name.startswith(wheel.dist_info)
        and wheel.row(name) == parent.row(name)
        and wheel.is_executable(name) == parent.is_executable(name)
    }


def install(
    wheel: Wheel,
    scheme: Scheme,
    present: Collection[str] = (),
    dist_info_files: Mapping[str, bytes] | None = None,
    launcher_rows: Iterable[Sequence[str]] | None = None,
) -> LayerFiles:
    """Return the files of an installed wheel, except the members `present` in a lower layer.

    To replace an existing install, pass the `dist_info_files` that its installer added, and the
    RECORD rows of its launchers. Those launchers then stay, and no new ones are written.
    """
    info = f"{scheme.site}/{wheel.dist_info}"
    files: LayerFiles = {}
    record: dict[str, Row] = {}
    written = {f"{info}/{name}": data for name, data in (dist_info_files or {}).items()}
    written[f"{info}/INSTALLER"] = b"enginekiln\n"
    scripts = _launchers(wheel, scheme) if launcher_rows is None else {}
    for name, path in scheme.places(wheel).items():
        if path == f"{info}/RECORD":
            continue
        if re.match(r"[^/]*\.data/scripts/", name):
            data = bytes(wheel.read(name))
            scripts[path] = re.sub(rb"\A#!pythonw?.*", encode(f"#!/{scheme.python}"), data)
            continue
        if not (scheme.checkout and path.startswith(f"{scheme.checkout}/")):
            record[path] = wheel.record.get(name) or wheel.row(name)
        if name not in present:
            files[path] = Entry.of(wheel.member(name))
    for path, data in (written | scripts).items():
        files[path], record[path] = Entry.file(data, path in scripts), Row.of(data)
    record[f"{info}/RECORD"] = Row("", "")
    listed = [(_relative(path, scheme.site), row.digest, row.size) for path, row in record.items()]
    listed_file = _record_file(wheel, [*listed, *(launcher_rows or ())])
    return files | {f"{info}/RECORD": Entry.file(listed_file)}


def _record_file(wheel: Wheel, rows: Iterable[Sequence[str]]) -> bytes:
    try:
        entries = [(_SITE_SCHEME, RecordEntry.from_elements(*row)) for row in rows]
    except (InvalidRecordEntry, TypeError) as error:
        raise InputError(f"{wheel.path.name} has a malformed RECORD: {error}") from None
    return construct_record_file(entries).read()


def _relative(path: str, site: str) -> str:
    # Most paths are inside site-packages, and relpath would be slow for thousands of them.
    short = path.removeprefix(f"{site}/")
    return posixpath.relpath(f"/{path}", f"/{site}") if short == path else short


def _launchers(wheel: Wheel, scheme: Scheme) -> dict[str, bytes]:
    """Return a launcher script for each of the wheel's entry points, by its path."""
    if (name := f"{wheel.dist_info}/entry_points.txt") not in wheel:
        return {}
    launchers = {}
    try:
        for script, module, function, _ in parse_entrypoints(decode(bytes(wheel.read(name)))):
            if "/" in script or not script.strip("."):
                raise configparser.Error(f"{script!r} is not a file name")
            imported = function.partition(".")[0]
            text = _LAUNCHER.format(
                python=scheme.python, module=module, imported=imported, function=function
            )
            launchers[posixpath.join(scheme.prefix, "bin", script)] = encode(text)
    except (configparser.Error, AssertionError) as error:  # installer asserts on a bad entry.
        raise InputError(
            f"{wheel.path.name} has a malformed {name}, which no installer takes. Lock another "
            f"version of it. {error}"
        ) from None
    return launchers
