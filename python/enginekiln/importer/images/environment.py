"""Lists the packages that the engine's Python sees in an image, and the files of each."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from enginekiln.fetch.image_packages import Installed, InstallRecord, install_record, packages_at
from enginekiln.oci.filesystem import Filesystem, Node, folders_above
from enginekiln.oci.listing import FILE, FOLDER, LINK
from enginekiln.oci.python_path import search_paths
from enginekiln.wheels.wheel import Row

# What installers and Python itself keep in a site folder.
BOOKKEEPING = re.compile(
    r"(.*/)?__pycache__/|[^/]*\.(dist-info|egg-info|egg-link)(/|$)|__editable__"
    r"|(README\.txt|easy-install\.pth|_virtualenv\.(py|pth))$"
)
_SYSTEM_SITE = "usr/lib/python3/dist-packages"


class SiteFile(NamedTuple):
    """A file that Python can import or read as package data."""

    path: str  # In the image.
    node: Node
    owner: str  # Its package's name, or "" if it belongs to none.

    @property
    def sha256(self) -> str:
        return self.node.item.sha256

    @property
    def is_the_systems(self) -> bool:
        """Whether it is in the folder that apt installs into."""
        return self.path.startswith(f"{_SYSTEM_SITE}/")


class Package(NamedTuple):
    """An installed package."""

    installed: Installed
    record: InstallRecord
    requirements: list[Requirement]
    recorded: dict[str, str]  # The sha256 that each file had when it was installed.
    layer: int  # The one that installed it.
    build: str  # The sha256 of its file WHEEL, which tells builds of one version apart.

    @property
    def version(self) -> str:
        return self.installed.version

    @property
    def is_the_systems(self) -> bool:
        """Whether apt installed it."""
        return self.installed.site == _SYSTEM_SITE


class Environment:
    """The packages and files of one Python. A file's name is its path in a wheel."""

    def __init__(self, image: Filesystem, engine: Installed) -> None:
        self.image, self.engine = image, engine
        found = packages_at(image, engine.site) | {engine.name: engine}
        self.packages = {name: _package(image, found[name]) for name in sorted(found)}
        path = search_paths(image, engine.site)[0]
        self.sites = [folder for folder in path if folder.endswith("-packages")]
        self.checkouts = {
            package.record.checkout: name
            for name, package in self.packages.items()
            if package.record.checkout
        }
        self.files = self._files()

    @property
    def python(self) -> str | None:
        """Its version, such as 3.12, if the site folder's path shows it."""
        return match[1] if (match := re.search(r"/python(3\.\d+)/", self.engine.site)) else None

    def _files(self) -> dict[str, SiteFile]:
        owners = {
            name: owner
            for owner, package in self.packages.items()
            for file in package.recorded
            for name in (file, *folders_above(file))
        } | {posixpath.basename(folder): owner for folder, owner in self.checkouts.items()}
        tops = [*self.checkouts, *(f"{s}/{n}" for s in self.sites for n in self.image.names_in(s))]
        files: dict[str, SiteFile] = {}
        taken = set()  # The first regular package with a name hides the later ones.
        for top in tops:
            folder, name = posixpath.split(top)
            for path, node in () if name in taken else _files_at(self.image, top):
                if not BOOKKEEPING.match(file := path.removeprefix(f"{folder}/")):
                    owner = owners.get(file) or next(
                        filter(None, map(owners.get, folders_above(file))), ""
                    )
                    files.setdefault(file, SiteFile(path, node, owner))
            taken |= {name} if self.image.is_file(f"{top}/__init__.py") else set()
        return files

    def path_of(self, package: str, name: str) -> str:
        """Return where a package's file is in the image, or where it would be."""
        if file := self.files.get(name):
            return file.path
        own = self.packages[package]
        checkout = own.record.checkout
        is_in_checkout = checkout and name.startswith(f"{posixpath.basename(checkout)}/")
        folder = posixpath.dirname(str(checkout)) if is_in_checkout else own.installed.site
        return posixpath.join(folder, name)

    def sha256_of(self, name: str) -> str | None:
        return file.sha256 if (file := self.files.get(name)) else None


def _files_at(
    image: Filesystem, top: str, above: tuple[str, ...] = ()
) -> Iterator[tuple[str, Node]]:
    """Yield the files at or below a path. Links are followed, unless they lead in a circle."""
    node, real = image.node(top), image.real(top)
    if node and node.item.kind == FILE:
        yield top, node
    elif (
        node and node.item.kind == FOLDER and not any(f"{p}/".startswith(f"{real}/") for p in above)
    ):
        for path, child in image.walk(top):
            if child.item.kind == FILE:
                yield path, child
            elif child.item.kind == LINK:
                yield from _files_at(image, path, (*above, image.real(posixpath.dirname(path))))


def _package(image: Filesystem, installed: Installed) -> Package:
    record, info = install_record(image, installed), installed.dist_info
    recorded = dict.fromkeys((name for name, *_ in record.rows), "")
    for name, *hashed in record.rows:
        with suppress(ValueError, TypeError):  # A row need not have a hash.
            recorded[name] = Row(*hashed).sha256
    requirements = []
    for line in image.text(f"{info}/METADATA").splitlines():
        with suppress(InvalidRequirement):
            requirements.append(Requirement(line))
    metadata, wheel = image.node(f"{info}/METADATA"), image.node(f"{info}/WHEEL")
    layer, build = metadata.layer if metadata else 0, wheel.item.sha256 if wheel else ""
    return Package(installed, record, requirements, recorded, layer, build)
