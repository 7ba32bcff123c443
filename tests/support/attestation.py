"""Holds a folder's SBOM and provenance against the schemas in their makers' own packages."""

import json
import re
from pathlib import Path

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from google.protobuf import json_format
from in_toto_attestation.predicates.provenance.v1 import provenance_pb2
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.resource_descriptor import ResourceDescriptor
from in_toto_attestation.v1.statement import Statement
from packageurl import PackageURL

SBOM, PROVENANCE = "sbom.cdx.json", "provenance.json"
_CYCLONEDX = JsonStrictValidator(SchemaVersion.V1_6)


def require_valid(folder) -> tuple[dict, dict]:
    """The SBOM and the provenance. Raises AssertionError for one that is not valid."""
    bill, statement = (Path(folder, name).read_text() for name in (SBOM, PROVENANCE))
    return _valid_sbom(bill), _valid_provenance(statement)


def _valid_sbom(text):
    error = _CYCLONEDX.validate_str(text)
    assert error is None, error
    bill = json.loads(text)
    # The rest is in the specification's text, but not in its schema.
    assert bill["specVersion"] == "1.6"
    refs = [part["bom-ref"] for part in (bill["metadata"]["component"], *bill["components"])]
    assert len(refs) == len(set(refs)), "a bom-ref is not unique"
    for edge in bill["dependencies"]:
        assert {edge["ref"], *edge["dependsOn"]} <= set(refs), f"{edge} names no component"
    for purl in (part["purl"] for part in bill["components"]):
        assert PackageURL.from_string(purl).to_string() == purl, f"{purl} is not canonical"
    return bill


def _valid_provenance(text):
    try:
        statement = json_format.Parse(text, statement_pb2.Statement())
        Statement.copy_from_pb(statement).validate()
        fields = json.loads(text)
        predicate = json_format.ParseDict(fields["predicate"], provenance_pb2.Provenance())
        definition, run = predicate.build_definition, predicate.run_details
        resources = [*statement.subject, *definition.resolved_dependencies, *run.byproducts]
        for resource in resources:
            ResourceDescriptor.copy_from_pb(resource).validate()
    except (json_format.ParseError, ValueError) as error:
        raise AssertionError(error) from error
    # Protocol buffers have no required fields. These are the ones of SLSA's Build L1.
    assert statement.predicate_type == "https://slsa.dev/provenance/v1"
    assert definition.external_parameters.fields, "there are no externalParameters"
    for uri in (definition.build_type, run.builder.id):
        assert re.fullmatch(r"[a-z][a-z0-9+.-]*:\S+", uri), f"{uri!r} is no URI"
    for resource in resources:
        assert re.fullmatch("[0-9a-f]{64}", resource.digest["sha256"]), f"{resource} has no hash"
    return fields
