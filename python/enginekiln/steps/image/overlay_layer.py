"""One layer that replaces packages where an image has them installed."""

import posixpath
from collections.abc import Iterable
from pathlib import Path

from enginekiln.fetch.image_packages import Installed, contents_of
from enginekiln.fetch.origins.install import INSTALLERS_OWN
from enginekiln.fetch.pin import Pin
from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.listing import FOLDER
from enginekiln.steps.image import bytecode
from enginekiln.steps.image.installing import Scheme, install, unchanged
from enginekiln.steps.image.layer import Entry, LayerFiles, LayerKind, whiteouts, write_layer_set
from enginekiln.wheels.wheel import Wheel


class OverlayLayer:
    """The wheels that it is given must stay open until it has written."""

    def __init__(self, image: Filesystem, site: str) -> None:
        self._image, self._site = image, site
        self._files: LayerFiles = {}
        self._gone: set[str] = set()
        self._pins: list[Pin] = []
        self._built: list[Wheel] = []

    def _scheme(self, site: str, checkout: str | None = None) -> Scheme:
        prefix = "/".join(site.split("/")[:-3])
        own = posixpath.join(prefix, "bin/python3")
        python = own if self._image.is_file(own) else self._image.program("python3") or own
        return Scheme(prefix, site, python, checkout)

    def patch(self, installed: Installed, copy: Wheel, built: Wheel) -> None:
        """`copy` is the install as a wheel, which `built` was made from."""
        contents = contents_of(self._image, installed)
        scheme = self._scheme(installed.site, contents.checkout)
        notes = {
            name: text.encode()
            for name in ("REQUESTED", *(["direct_url.json"] if contents.checkout else []))
            if (text := contents.package.read_text(name)) is not None
        }
        own = (row for row in contents.rows if INSTALLERS_OWN.match(row[0]))
        rows = [row for row in own if ".dist-info/" not in row[0] and not row[0].endswith(".pyc")]
        self._files |= install(built, scheme, unchanged(built, copy), notes, rows)
        self._gone |= {*scheme.places(copy).values()} - {*scheme.places(built).values()}
        self._gone |= {path for path, _ in self._image.walk(installed.dist_info)}
        self._built.append(built)

    def remove(self, installed: Installed) -> None:
        contents = contents_of(self._image, installed)
        listed = (posixpath.normpath(f"{installed.site}/{row[0]}") for row in contents.rows)
        self._gone |= {*listed, *(path for path, _ in self._image.walk(installed.dist_info))}

    def add(self, wheel: Wheel, pin: Pin | None) -> None:
        """With no pin, it is one of ours."""
        self._files |= install(wheel, self._scheme(self._site))
        self._pins += [pin] if pin else []
        self._built += [] if pin else [wheel]

    def write(self, python: Path | None, folder: Path) -> None:
        """`python` makes bytecode, if the image's is of its version."""
        files = {self._real(path): entry for path, entry in self._files.items()}
        gone = set(map(self._real, self._gone))
        gone |= set(self._bytecode_of([*files, *gone]))
        files |= bytecode.compiled(files, python) if python else {}
        for path, entry in files.items():
            if node := self._image.node(path):
                files[path] = entry._replace(owner=node.item.owner)
        there = {path for path, node in self._image.walk() if not node.children}
        hidden = whiteouts(gone & there, (there - gone) | files.keys())
        layers = {LayerKind.PATCHED: files | hidden}
        write_layer_set(
            folder, layers, pins=self._pins, built=self._built, folder_at=self._folder_at
        )

    def _real(self, path: str) -> str:
        """A layer's folder would take the place of a link to one."""
        folder, name = posixpath.split(path)
        return posixpath.join(self._image.real(folder), name)

    def _bytecode_of(self, paths: Iterable[str]) -> Iterable[str]:
        """For any Python, with any optimization."""
        for folder, name in (posixpath.split(path) for path in paths if path.endswith(".py")):
            cache = self._image.node(f"{folder}/__pycache__")
            own = (n for n in (cache.children if cache else ()) if n.startswith(name[:-2]))
            yield from (self._real(f"{folder}/__pycache__/{n}") for n in own)

    def _folder_at(self, path: str) -> Entry:
        node = self._image.node(path)
        is_there = node and node.item.kind == FOLDER
        return Entry(node.item.mode, owner=node.item.owner) if node and is_there else Entry()
