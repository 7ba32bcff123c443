"""The Python packages that are installed in an image."""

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
from enginekiln.fetch.origins.install import editable_folders
from enginekiln.fetch.pin import canonical_name
from enginekiln.oci import blobs
from enginekiln.oci.filesystem import Filesystem

_DIST_INFO = re.compile(r"(.*/(?:site|dist)-packages)/([^/-]+)-([^/-]+)\.dist-info")


class Installed(NamedTuple):
    name: str
    version: str
    site: str
    dist_info: str


class Contents(NamedTuple):
    """An installed package's own account of itself."""

    package: metadata.Distribution  # A copy of its dist-info folder.
    rows: list[list[str]]  # Of its RECORD.
    checkout: str | None  # The package's folder, if it runs from elsewhere.


@functools.cache
def packages_in(files: Filesystem) -> Sequence[Installed]:
    """It walks the whole image, and one command asks several times."""
    found = (
        _DIST_INFO.fullmatch(path) for path, node in files.walk() if "METADATA" in node.children
    )
    return sorted(Installed(canonical_name(m[2]), m[3], m[1], m[0]) for m in found if m)


def chosen_package(files: Filesystem, choice: str, engines: Sequence[str]) -> Installed:
    """`choice` is empty, a package's name, or its site's path and then its name."""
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


def key_of(files: Filesystem, installed: Installed) -> str:
    """Names what the cache keeps of this install."""
    return hashlib.sha256(encode(f"{files.image.sha256} {installed.dist_info}")).hexdigest()[:32]


def contents_of(files: Filesystem, installed: Installed) -> Contents:
    key, paths = key_of(files, installed), [path for path, _ in files.walk(installed.dist_info)]
    root = cached(blobs.cache_path(f"info-{key}"), lambda root: files.extract(paths, root))
    package = metadata.PathDistribution(root / installed.dist_info)
    try:
        rows = list(filter(None, csv.reader((package.read_text("RECORD") or "").splitlines())))
        folders = editable_folders(installed.name, package.read_text("direct_url.json"))
    except (csv.Error, ValueError, LookupError, AttributeError) as error:
        raise blobs.damaged(files.image.name, f"{installed.dist_info}: {error}") from None
    checkouts = (str(f).lstrip("/") for f in folders if files.is_file(f"{f}/__init__.py"))
    return Contents(package, rows, next(checkouts, None))


def paths_of(files: Filesystem, installed: Installed, contents: Contents) -> list[str]:
    """What its RECORD lists, and all that its folders hold."""
    listed = [posixpath.normpath(f"{installed.site}/{row[0]}") for row in contents.rows]
    tops = {f"{installed.site}/{row[0].partition('/')[0]}" for row in contents.rows}
    folders = [top for top in tops if files.is_file(f"{top}/__init__.py")]
    folders += filter(None, [installed.dist_info, contents.checkout])
    return [*listed, *(path for folder in folders for path, _ in files.walk(folder))]
