"""Finds the Python packages that are installed in a container image, and their files."""

import csv
import functools
import hashlib
import posixpath
import re
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError
from enginekiln.base.text import encode
from enginekiln.fetch.origins.install import editable_folders, record_rows
from enginekiln.fetch.pin import canonical_name
from enginekiln.oci import blobs
from enginekiln.oci.filesystem import Filesystem

_DIST_INFO = re.compile(
    r"(?P<site>.*/(site|dist)-packages)/(?P<name>[^/-]+)-(?P<version>[^/-]+)\.dist-info"
)


class Installed(NamedTuple):
    """A package that is installed in an image."""

    name: str
    version: str
    site: str  # Its site-packages folder.
    dist_info: str


class InstallRecord(NamedTuple):
    """What an installed package's dist-info folder says about its files."""

    package: metadata.Distribution  # Reads a cached copy of its dist-info folder.
    rows: list[list[str]]  # The path, hash and size of each file in its RECORD.
    checkout: str | None  # The package's folder, if it is an editable install.

    def recorded_paths(self, site: str) -> list[str]:
        return [posixpath.normpath(f"{site}/{path}") for path, *_ in self.rows]


@functools.cache
def packages_in(files: Filesystem) -> Sequence[Installed]:
    """List an image's packages. The result is cached, because this walks the whole image."""
    folders = (path for path, node in files.walk() if "METADATA" in node.children)
    found = map(_DIST_INFO.fullmatch, folders)
    return sorted(
        Installed(canonical_name(m["name"]), m["version"], m["site"], m[0]) for m in found if m
    )


def packages_at(files: Filesystem, site: str) -> dict[str, Installed]:
    """Return the packages in one site-packages folder of an image, by name."""
    return {package.name: package for package in packages_in(files) if package.site == site}


def chosen_package(files: Filesystem, choice: str, engines: Sequence[str]) -> Installed:
    """Find the package that `choice` names as NAME or /SITE/NAME, or else the one engine."""
    site, _, name = choice.rpartition("/")
    names, image = [canonical_name(name)] if name else engines, files.image.name
    found = [p for p in packages_in(files) if p.name in names]
    found = [p for p in found if not site or p.site == files.real(site)]
    if not found:
        raise InputError(
            f"the image {image} has no {' or '.join(names)} installed{site and f' in {site}'}. "
            "Name one that has, or a package in it as oci:IMAGE#NAME. To build on it, name a "
            "release, and give the image to --base."
        )
    if len(found) > 1:
        each = "".join(f"\n  oci:{image}#/{p.site}/{p.name}" for p in found)
        what = " and ".join(f"{p.name} {p.version}" for p in found)
        raise InputError(f"the image {image} has {what}. Name the one to patch:{each}")
    return found[0]


def cache_key(files: Filesystem, installed: Installed) -> str:
    """Return a key for the cached files that describe this package in this image."""
    return hashlib.sha256(encode(f"{files.image.sha256} {installed.dist_info}")).hexdigest()[:32]


def install_record(files: Filesystem, installed: Installed) -> InstallRecord:
    key, paths = cache_key(files, installed), [path for path, _ in files.walk(installed.dist_info)]
    root = cached(blobs.cache_path(f"info-{key}"), lambda root: files.extract(paths, root))
    package = metadata.PathDistribution(root / installed.dist_info)
    try:
        rows = record_rows(package)
        folders = editable_folders(installed.name, package.read_text("direct_url.json"))
    except (csv.Error, ValueError, LookupError, AttributeError) as error:
        raise blobs.damaged(files.image.name, f"{installed.dist_info}: {error}") from None
    checkouts = (str(f).lstrip("/") for f in folders if files.is_file(f"{f}/__init__.py"))
    return InstallRecord(package, rows, next(checkouts, None))


def paths_of(files: Filesystem, installed: Installed) -> list[str]:
    """Return the paths that a package's RECORD lists, and all others in its folders."""
    record = install_record(files, installed)
    listed = record.recorded_paths(installed.site)
    tops = {f"{installed.site}/{path.partition('/')[0]}" for path, *_ in record.rows}
    folders = [top for top in tops if files.is_file(f"{top}/__init__.py")]
    folders += filter(None, [installed.dist_info, record.checkout])
    return [*listed, *(path for folder in folders for path, _ in files.walk(folder))]
