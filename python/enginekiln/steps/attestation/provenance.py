"""Describes how a build was made, as an in-toto Statement v1 with SLSA's provenance v1."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from enginekiln import __version__
from enginekiln.base.document import Fields
from enginekiln.steps.attestation.inventory import Inventory, Package

FILE = "provenance.json"
# The same for Bazel and the command line, which give the same bytes.
_BUILDER = "urn:enginekiln:builder"


def fields(inventory: Inventory, byproducts: Mapping[str, str]) -> dict[str, object]:
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": _files(inventory.subjects),
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": f"urn:enginekiln:{inventory.kind}:v1",
                "externalParameters": {"name": inventory.name, **inventory.machine},
                "resolvedDependencies": list(_inputs(inventory)),
            },
            "runDetails": {
                "builder": {"id": _BUILDER, "version": {"enginekiln": __version__}},
                "byproducts": _files(byproducts),
            },
        },
    }


def is_ours(found: Fields) -> bool:
    """Say whether enginekiln wrote this document."""
    return bool(found["predicate"]["runDetails"]["builder"]["id"] == _BUILDER)


def subjects(folder: Path) -> dict[str, str]:
    """Return the hash of each output that our provenance in a folder lists, by its name."""
    listed = json.loads((folder / FILE).read_bytes())["subject"]
    return {subject["name"]: subject["digest"]["sha256"] for subject in listed}


def _files(hashes: Mapping[str, str]) -> list[dict[str, object]]:
    return [{"name": name, "digest": {"sha256": hashes[name]}} for name in sorted(hashes)]


def _inputs(inventory: Inventory) -> Iterator[dict[str, object]]:
    """Yield the base image, each built wheel's bases and patches, and then the other pins."""
    if inventory.base:
        yield _input(inventory.base, role="base-image")
    for package in inventory.packages:
        for ancestor in package.ancestors:
            yield _input(ancestor, role="base", package=package.name)
        for patch in package.patches:
            # The hash is of the patch in canonical form, and not of its file.
            annotations = {"role": "patch", "package": package.name, "digestOf": "canonical-diff"}
            yield {
                "name": patch.name,
                "digest": {"sha256": patch.sha256},
                "annotations": annotations,
            }
    yield from (_input(p, role="pin") for p in inventory.packages if not p.is_built)


def _input(package: Package, /, **annotations: str) -> dict[str, object]:
    return {
        "name": package.file or package.name,
        **({"uri": package.purl} if package.purl else {}),
        "digest": {"sha256": package.sha256},
        "annotations": annotations,
    }
