"""Lists a build's packages and patches as a software bill of materials, in CycloneDX 1.6."""

import json
import uuid
from collections.abc import Mapping
from urllib.parse import quote

from enginekiln import __version__
from enginekiln.base.document import Fields
from enginekiln.base.text import encode
from enginekiln.steps.attestation.inventory import Inventory, Package
from enginekiln.wheels.licenses import as_spdx

FILE = "sbom.cdx.json"
_TOOL = "enginekiln"
_SERIAL_NAMESPACE = uuid.UUID("ed05f9ad-7ae4-4e87-baa2-2f22b17526c4")  # Arbitrary, but fixed.


def fields(inventory: Inventory) -> dict[str, object]:
    base = [inventory.base] if inventory.base else []
    refs = [package.purl for package in (*base, *inventory.packages)]
    needs = _needs(inventory.packages)
    # Declare what we do not know: a lock has no dependency graph, and a base image is not read.
    gaps = (
        {"aggregate": "incomplete", "dependencies": list(needs)},
        {"aggregate": "unknown", "assemblies": [package.purl for package in base]},
    )
    content = {
        "metadata": {
            "tools": {
                "components": [{"type": "application", "name": _TOOL, "version": __version__}]
            },
            "component": _root_component(inventory),
        },
        "components": [
            *({"bom-ref": p.purl, **_component(p), "type": "container"} for p in base),
            *({"bom-ref": p.purl, **_component(p)} for p in inventory.packages),
        ],
        "dependencies": [
            {"ref": ref, "dependsOn": others}
            for ref, others in {inventory.kind: refs, **needs}.items()
        ],
        "compositions": [gap for gap in gaps if all(gap.values())],
    }
    serial = uuid.uuid5(
        _SERIAL_NAMESPACE, json.dumps([content, sorted(inventory.subjects.items())])
    )
    heading = {"bomFormat": "CycloneDX", "specVersion": "1.6", "serialNumber": serial.urn}
    return {**heading, "version": 1, **content}


def is_ours(found: Fields) -> bool:
    """Say whether only enginekiln wrote this document. A tool that edits one adds its own name."""
    return [tool["name"] for tool in found["metadata"]["tools"]["components"]] == [_TOOL]


def _root_component(inventory: Inventory) -> dict[str, object]:
    return {
        "bom-ref": inventory.kind,
        "type": "container" if inventory.kind == "image" else "application",
        "name": inventory.name,
        "properties": _properties({"kind": inventory.kind, **inventory.machine}),
    }


def _needs(packages: list[Package]) -> dict[str, list[str]]:
    """Map each package to its requirements. An empty list is left out, as it would claim "none"."""
    wheels = {p.name: p.purl for p in packages if p.purl.startswith("pkg:pypi/")}
    needs = {p.purl: sorted(wheels[name] for name in p.needs & wheels.keys()) for p in packages}
    return {ref: others for ref, others in needs.items() if others}


def _component(package: Package) -> dict[str, object]:
    # CycloneDX has no field for a patch's hash, so it goes in the properties.
    hashes = {f"patch:{patch.name}": patch.sha256 for patch in package.patches}
    patches = ({"url": quote(encode(patch.name))} for patch in package.patches)
    pedigree = {
        "ancestors": list(map(_component, package.ancestors)),
        "patches": [{"type": "unofficial", "diff": diff} for diff in patches],
    }
    return _without_empty(
        {
            "type": "library" if package.purl else "file",
            "name": package.name,
            "version": package.version,
            "purl": package.purl,
            "cpe": package.cpe,
            "hashes": [{"alg": "SHA-256", "content": package.sha256}],
            "licenses": _licenses(package),
            "pedigree": _without_empty(pedigree),
            "properties": _properties({"file": package.file, **hashes}),
        }
    )


def _licenses(package: Package) -> list[dict[str, object]]:
    """Give a lone licence as an SPDX expression if it is one, as policies are written in those."""
    if len(package.licenses) == 1 and (expression := as_spdx(package.licenses[0])):
        return [{"expression": expression, "acknowledgement": "declared"}]
    return [{"license": {"name": name, "acknowledgement": "declared"}} for name in package.licenses]


def _properties(facts: Mapping[str, str]) -> list[dict[str, object]]:
    return [
        {"name": f"{_TOOL}:{key}", "value": value} for key, value in _without_empty(facts).items()
    ]


def _without_empty(values: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if value}
