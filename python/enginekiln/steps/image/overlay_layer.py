"""Builds one layer that patches, adds or removes Python packages in an existing image."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from enginekiln.fetch.image_packages import (
    Installed,
    distribution,
    install_record,
    packages_seen_from,
)
from enginekiln.fetch.origins.install import INSTALLERS_OWN
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.listing import FOLDER
from enginekiln.oci.python_path import search_paths
from enginekiln.steps.image import bytecode
from enginekiln.steps.image.imports import sources_among
from enginekiln.steps.image.installing import Scheme, install, unchanged
from enginekiln.steps.image.layer import (
    Entry,
    ImportChanges,
    LayerFiles,
    LayerKind,
    whiteouts,
    write_layer_set,
)
from enginekiln.wheels.licenses import Licenses, licenses_of
from enginekiln.wheels.wheel import Wheel


def _is_launcher(path: str) -> bool:
    """Say whether the installer generated this file to start or find the package."""
    is_metadata = ".dist-info/" in path
    return bool(INSTALLERS_OWN.match(path)) and not is_metadata and not path.endswith(".pyc")


class OverlayLayer:
    """Collects changes to an image's packages. Its wheels must stay open until `write`."""

    def __init__(self, image: Filesystem, site: str) -> None:
        self._image, self._site = image, site
        self._files: LayerFiles = {}
        self._gone: set[str] = set()
        self._pins: list[Pin] = []
        self._licenses: dict[str, Licenses] = {}
        self._built: list[Wheel] = []
        self._sources: dict[str, str | None] = {}

    def _scheme(self, site: str, checkout: str | None = None) -> Scheme:
        prefix = "/".join(site.split("/")[:-3])
        own = posixpath.join(prefix, "bin/python3")
        python = own if self._image.is_file(own) else self._image.program("python3") or own
        return Scheme(prefix, site, python, checkout)

    def patch(self, installed: Installed, copy: Wheel, built: Wheel) -> None:
        """Replace an installed package with `built`, writing only the files that differ.

        `copy` is the installed package repacked as a wheel, from which `built` was made.
        """
        record = install_record(self._image, installed)
        scheme = self._scheme(installed.site, record.checkout)
        dist_info_files = {
            name: text.encode()
            for name in ("REQUESTED", *(["direct_url.json"] if record.checkout else []))
            if (text := distribution(self._image, installed).read_text(name)) is not None
        }
        rows = [(path, *rest) for path, *rest in record.rows if _is_launcher(path)]
        present = unchanged(built, copy)
        self._files |= install(built, scheme, present, dist_info_files, rows)
        self._expect(built, scheme, {*built.names} - present)
        self._gone |= {*scheme.places(copy).values()} - {*scheme.places(built).values()}
        # An old dist-info folder that was left beside it would give the wrong version.
        for each in self._installs_of(installed.name):
            if each.site == installed.site:
                self._gone |= {path for path, _ in self._image.walk(each.dist_info)}
        self._built.append(built)

    def remove(self, name: str) -> None:
        """Remove a package from every folder on Python's path, wherever its RECORD lists files."""
        # A copy with no RECORD cannot be removed. The check of the finished image then finds it.
        modules = [name.replace("-", "_"), *self._listed_modules(name)]
        sources = [module + ending for module in modules for ending in (".py", "/__init__.py")]
        for installed in self._installs_of(name):
            record = install_record(self._image, installed)
            self._gone |= {*record.recorded_paths(installed.site)}
            self._gone |= {path for path, _ in self._image.walk(installed.dist_info)}
            sources += (path for path, *_ in record.rows)
        self._sources |= dict.fromkeys(sources_among(sources))

    def _listed_modules(self, name: str) -> Iterator[str]:
        """Yield the modules that a package's top_level.txt names. Debian's have only that list."""
        for folder in search_paths(self._image, self._site)[0]:
            for entry in self._image.names_in(folder):
                is_metadata = entry.endswith((".egg-info", ".dist-info"))
                if is_metadata and canonical_name(re.split(r"-|\.egg", entry)[0]) == name:
                    yield from self._image.text(f"{folder}/{entry}/top_level.txt").split()

    def add(self, wheel: Wheel, pin: Pin | None) -> None:
        """Install a wheel. `pin` is None for one that we built."""
        self._files |= install(wheel, scheme := self._scheme(self._site))
        self._expect(wheel, scheme, wheel.names)
        self._pins += [pin] if pin else []
        self._licenses[wheel.path.name] = licenses_of(wheel)
        self._built += [] if pin else [wheel]

    def write(self, python: Path | None, out: Path) -> None:
        """Write the layer. Pass the pinned `python` for bytecode, if its version fits."""
        files = {self._real(path): entry for path, entry in self._files.items()}
        gone = set(map(self._real, self._gone))
        gone |= set(self._bytecode_of([*files, *gone]))
        files |= bytecode.compiled(files, python) if python else {}
        for path, entry in files.items():
            if node := self._image.node(path):
                files[path] = entry._replace(owner=node.item.owner)
        existing = {path for path, node in self._image.walk() if not node.children}
        hidden = whiteouts(gone & existing, (existing - gone) | files.keys())
        layers = {LayerKind.PATCHED: files | hidden}
        changes = ImportChanges(self._site, self._sources)
        write_layer_set(
            out, layers, "", self._pins, self._built, self._folder_at, changes, self._licenses
        )

    def _installs_of(self, name: str) -> list[Installed]:
        return [each for each in packages_seen_from(self._image, self._site) if each.name == name]

    def _expect(self, wheel: Wheel, scheme: Scheme, names: Iterable[str]) -> None:
        """Note the folder from which the finished image must import these members of a wheel."""
        for name in sources_among(names):
            self._sources[name] = self._image.real(scheme.place(wheel, name).removesuffix(name))

    def _real(self, path: str) -> str:
        """Resolve the links in a path's folder. A folder in our layer would replace them."""
        folder, name = posixpath.split(path)
        return posixpath.join(self._image.real(folder), name)

    def _bytecode_of(self, paths: Iterable[str]) -> Iterable[str]:
        """Yield the image's .pyc files for these sources, for any version of Python."""
        for folder, name in (posixpath.split(path) for path in paths if path.endswith(".py")):
            cache = self._image.node(f"{folder}/__pycache__")
            own = (n for n in (cache.children if cache else ()) if n.startswith(name[:-2]))
            yield from (self._real(f"{folder}/__pycache__/{n}") for n in own)

    def _folder_at(self, path: str) -> Entry:
        """Describe a folder with the mode and owner that it has in the image."""
        node = self._image.node(path)
        exists = node and node.item.kind == FOLDER
        return Entry(node.item.mode, owner=node.item.owner) if node and exists else Entry()
