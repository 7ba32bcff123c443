"""Writes a build's SBOM (what it holds) and its provenance (what it was made from).

The same build must give the same bytes anywhere, so neither document has a time, a URL or a path.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.target import Target
from enginekiln.steps.attestation import provenance, sbom
from enginekiln.steps.attestation.inventory import Inventory, base_image, packages_of
from enginekiln.wheels.licenses import Licenses


def documents(
    name: str,
    subjects: Mapping[str, str],
    target: Target,
    pins: Sequence[Pin],
    built: Sequence[Path],
    kind: str,
    base: tuple[str, str] | None = None,
    *,
    hashes: Mapping[str, str] | None = None,
    licenses: Mapping[str, Licenses] | None = None,
) -> dict[str, bytes]:
    """Return both documents by file name.

    `kind` is "wheelhouse", "bundle" or "image", and `subjects` has the hash of each output. `built`
    lists the wheels that we built; each replaces the pin of the same name. Such a wheel is read to
    hash it, unless `subjects` or `hashes` has its file name. `base` is the name of a base image and
    the hash of its manifest. `licenses` has those of the pins, by their file names.
    """
    packages = packages_of(pins, built, {**(hashes or {}), **subjects}, licenses or {})
    inventory = Inventory(name, kind, subjects, target, packages, base and base_image(*base))
    bill = _render(sbom.fields(inventory))
    statement = provenance.fields(inventory, {sbom.FILE: hashlib.sha256(bill).hexdigest()})
    return {sbom.FILE: bill, provenance.FILE: _render(statement)}


def _render(fields: Mapping[str, object]) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"


def require_replaceable(folder: Path) -> None:
    """Refuse a folder in which we would overwrite a document that is not ours."""
    for file, is_ours in {sbom.FILE: sbom.is_ours, provenance.FILE: provenance.is_ours}.items():
        if not os.path.lexists(folder / file):
            continue
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if is_ours(json.loads((folder / file).read_bytes())):
                continue
        raise InputError(f"{folder} has a {file} of yours. Move it, or give -o another folder.")
