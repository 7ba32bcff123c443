"""Finds the Python packages that are installed in a container image, and their files."""

import csv
import functools
import hashlib
import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

from enginekiln.base.derived import cached
from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.base.text import encode
from enginekiln.fetch.origins.install import editable_folders
from enginekiln.fetch.pin import canonical_name
from enginekiln.oci import blobs
from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.launch import launch_of
from enginekiln.oci.python_path import provider, search_paths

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

    rows: list[list[str]]  # The path, hash and size of each file in its RECORD.
    # The package's folder, if Python imports it from elsewhere than the site folder. That is so
    # for an editable install, and for a checkout that comes first on Python's path.
    checkout: str | None
    direct_url: Fields  # Where it came from, unless that was an index.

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


def packages_seen_from(files: Filesystem, site: str) -> list[Installed]:
    """List the packages that the Python of a site folder sees, in the order of its path."""
    path = search_paths(files, site)[0]
    return [package for folder in path for package in packages_in(files) if package.site == folder]


def packages_at(files: Filesystem, site: str) -> dict[str, Installed]:
    """Return, by name, the install of each package that the Python of a site folder uses."""
    return {package.name: package for package in reversed(packages_seen_from(files, site))}


def installs_in_use(files: Filesystem, name: str) -> list[Installed]:
    """List a package's installs, except those that the image is sure not to import."""

    def first_on_path(site: str) -> list[Installed]:
        seen = [each for each in packages_seen_from(files, site) if each.name == name]
        return [each for each in seen if each.site == seen[0].site]

    if launch_of(files).is_certain and (found := first_on_path("")):
        return found
    return [
        each
        for each in packages_in(files)
        if each.name == name and each in first_on_path(each.site)
    ]


def choice_of(files: Filesystem, installed: Installed) -> str:
    """Return the text after the `#` of a SPEC that names this install and no other."""
    same = [p for p in packages_in(files) if (p.name, p.site) == (installed.name, installed.site)]
    version = f"=={installed.version}" if len(same) > 1 else ""
    return f"/{installed.site}/{installed.name}{version}"


def chosen_package(files: Filesystem, choice: str, engines: Sequence[str]) -> Installed:
    """Find the package that `choice` names as [/SITE/]NAME[==VERSION], or else the one engine."""
    site, _, requirement = choice.rpartition("/")
    name, _, version = requirement.partition("==")
    names, image = [canonical_name(name)] if name else engines, files.image.name
    if site:
        found = [p for p in packages_in(files) if p.name in names and p.site == files.real(site)]
    else:
        found = [p for name in sorted(names) for p in installs_in_use(files, name)]
    if not (found := [p for p in found if version in ("", p.version)]):
        raise InputError(
            f"the image {image} has no {requirement or ' or '.join(names)} installed"
            f"{site and f' in {site}'}. Name one that has, or a package in it as oci:IMAGE#NAME. "
            "To build on it, name a release, and give the image to --base."
        )
    if len(found) > 1:
        each = "".join(f"\n  oci:{image}#{choice_of(files, p)}" for p in found)
        what = " and ".join(f"{p.name} {p.version}" for p in found)
        raise InputError(f"the image {image} has {what}. Name the one to patch:{each}")
    return found[0]


def cache_key(files: Filesystem, installed: Installed) -> str:
    """Return a key for the cached files that describe this package in this image."""
    return hashlib.sha256(encode(f"{files.image.sha256} {installed.dist_info}")).hexdigest()[:32]


def distribution(files: Filesystem, installed: Installed) -> metadata.Distribution:
    """Open a cached copy of a package's dist-info folder."""
    key, paths = cache_key(files, installed), [path for path, _ in files.walk(installed.dist_info)]
    root = cached(blobs.cache_path(f"info-{key}"), lambda root: files.extract(paths, root))
    return metadata.PathDistribution(root / installed.dist_info)


def install_record(files: Filesystem, installed: Installed) -> InstallRecord:
    record, url, tops = (
        files.text(f"{installed.dist_info}/{name}")
        for name in ("RECORD", "direct_url.json", "top_level.txt")
    )
    try:
        rows = list(filter(None, csv.reader(record.splitlines())))
        folders = [
            f for name in (installed.name, *tops.split()) for f in editable_folders(name, url)
        ]
    except (csv.Error, ValueError, LookupError, AttributeError) as error:
        raise blobs.damaged(files.image.name, f"{installed.dist_info}: {error}") from None
    editable = [str(f).lstrip("/") for f in folders if files.is_file(f"{f}/__init__.py")]
    return InstallRecord(rows, _checkout(files, installed, rows, editable), json.loads(url or "{}"))


def _checkout(
    files: Filesystem, installed: Installed, rows: list[list[str]], editable: list[str]
) -> str | None:
    """Return the folder that Python imports the package from, unless that is an installed one."""
    paths = dict.fromkeys(path for path, *_ in rows)
    sizes = Counter(path.partition("/")[0] for path in paths)
    # Of a wheel's top-level packages, the largest is the one that it is known for.
    tops = [top for top, _ in sizes.most_common() if f"{top}/__init__.py" in paths]
    top = next(iter([*map(posixpath.basename, editable), *tops]), "")
    if not top:
        return None
    folder = provider(files, search_paths(files, installed.site)[0], f"{top}/__init__.py")
    is_installed = any((p.name, p.site) == (installed.name, folder) for p in packages_in(files))
    if folder is None or (is_installed and folder != installed.site):
        # An editable install's import hook is asked after all the folders on the path.
        return next(iter(editable), None)
    path = posixpath.join(folder, top)
    return path if not is_installed and files.is_file(f"{path}/__init__.py") else None


def paths_of(files: Filesystem, installed: Installed) -> list[str]:
    """Return the paths that a package's RECORD lists, and all others in its folders."""
    record = install_record(files, installed)
    listed = record.recorded_paths(installed.site)
    tops = {f"{installed.site}/{path.partition('/')[0]}" for path, *_ in record.rows}
    folders = [top for top in tops if files.is_file(f"{top}/__init__.py")]
    folders += filter(None, [installed.dist_info, record.checkout])
    return [*listed, *(path for folder in folders for path, _ in files.walk(folder))]
