"""Puts a bundle's files into a folder, and replaces or removes only what an earlier bundle wrote.

The earlier bundle's requirements.txt is the record of that, because it has each wheel's hash.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, transaction
from enginekiln.base.derived import sha256_of, size_and_mtime
from enginekiln.base.errors import InputError
from enginekiln.base.sharing import link_or_copy
from enginekiln.base.text import decode
from enginekiln.fetch.pin import canonical_name
from enginekiln.steps import attestation
from enginekiln.steps.attestation import provenance
from enginekiln.wheels.manifest import is_as_built

REQUIREMENTS = "requirements.txt"
HEADING = "and its whole runtime, for"
# In requirements.txt, this goes before a wheel that the user had put into the folder already.
USERS_WHEEL = "# Not written by enginekiln: "


class Source(NamedTuple):
    """A wheel to put into the folder."""

    path: Path
    sha256: str


class BundleFolder:
    """A folder that is new, or holds an earlier bundle, and may hold the user's files too."""

    def __init__(self, folder: Path) -> None:
        """Read the earlier bundle's record, and refuse to overwrite a document of the user's."""
        if folder.exists() and not folder.is_dir():
            raise InputError(
                f"{folder} is not a folder. Give -o the folder to write the bundle into."
            )
        transaction.settle(folder)
        attestation.require_replaceable(folder)
        self._folder, text = folder, _own_requirements(folder)
        pins = re.findall(r"(?m)^([\w.-]+)==(\S+) --hash=sha256:(\w+)", text)
        hashes = {(name, version): sha256 for name, version, sha256 in pins}
        # The hash that the earlier bundle gave to each wheel that it may have written.
        self._earlier: dict[str, str] = {}
        for path in folder.glob("*-*-*.whl"):
            name, version, _ = path.name.split("-", 2)
            is_users = path.is_symlink() or f"{USERS_WHEEL}{path.name}\n" in text
            if not is_users and (sha256 := hashes.get((canonical_name(name), version))):
                self._earlier[path.name] = sha256

    def users_wheels(self, wheels: Mapping[str, Source]) -> list[str]:
        """List the wheels that the user has put here already. Refuse one with other contents."""
        found = []
        for name, source in sorted(wheels.items()):
            path = self._folder / name
            if not os.path.lexists(path) or self._is_copy(path, source) or self._is_ours(path):
                continue
            if path.is_file() and sha256_of(path) == source.sha256:
                found.append(name)
            elif not is_as_built(path):
                raise InputError(
                    f"{path} is not as enginekiln wrote it, and the bundle has another file of "
                    "that name. Move it away, or give -o another folder. If the lane should have "
                    "that file, lock it with `enginekiln pin --with`."
                )
        return found

    def write(
        self, wheels: Mapping[str, Source], documents: Mapping[str, bytes], for_user: bool
    ) -> None:
        """Write the wheels and the documents, and remove the earlier bundle's other wheels."""
        folder = self._folder
        others = (folder / name for name in self._earlier.keys() - wheels.keys())
        outdated = list(filter(self._is_ours, others))
        # The copies are made aside, so that a full disk leaves the earlier bundle whole.
        with atomic.scratch_beside(folder / "wheels") as staged:
            staged.mkdir()
            for name, source in wheels.items():
                link_or_copy(source.path, staged / name, folder / name if for_user else None)
            with atomic.uninterrupted():
                for name in wheels:
                    (staged / name).replace(folder / name)
                transaction.write_all({folder / name: data for name, data in documents.items()})
                for path in outdated:
                    path.unlink()

    def _is_copy(self, path: Path, source: Source) -> bool:
        """Say, without reading gigabytes, whether an earlier bundle put this very file here."""
        is_listed = self._earlier.get(path.name) == source.sha256
        return is_listed and size_and_mtime(path) == size_and_mtime(source.path.resolve())

    def _is_ours(self, path: Path) -> bool:
        is_listed = path.name in self._earlier and path.is_file()
        return is_listed and sha256_of(path) == self._earlier[path.name]


def _own_requirements(folder: Path) -> str:
    """Read the folder's requirements.txt, and refuse one that is not as we left it."""
    if not os.path.lexists(path := folder / REQUIREMENTS):
        return ""
    text = decode(path.read_bytes()) if path.is_file() and not path.is_symlink() else ""
    if HEADING not in text.partition("\n")[0]:
        raise InputError(f"{folder} has a {REQUIREMENTS} of yours. Give -o another folder.")
    has_provenance = (folder / provenance.FILE).exists()
    if has_provenance and provenance.subjects(folder).get(REQUIREMENTS) != sha256_of(path):
        raise InputError(
            f"{path} was edited after enginekiln wrote it. Give -o another folder. To add a "
            "package to a bundle, lock it with `enginekiln pin --with`."
        )
    return text
