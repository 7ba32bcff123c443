"""Checks a library against a manylinux policy, using auditwheel's list of what each allows."""

import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

from enginekiln.gpu import elf


def findings(data: bytes | bytearray, policy: str, cpu: str, provided: set[str]) -> Iterator[str]:
    """Describe each violation. `provided` are libraries that torch or the driver brings."""
    package = importlib.util.find_spec("auditwheel")
    assert package
    policies = Path(str(package.origin)).with_name("policy") / "manylinux-policy.json"
    (rules,) = (found for found in json.loads(policies.read_bytes()) if found["name"] == policy)
    versions = {f"{k}_{v}" for k, listed in rules["symbol_versions"][cpu].items() for v in listed}
    needs = elf.dynamic_needs(data)
    # The CUDA runtime versions its symbols by its own name.
    allowed = {*rules["lib_whitelist"], *versions, *provided}
    for need in sorted({*needs.libraries, *needs.symbol_versions} - allowed):
        yield f"needs {need}, which {policy} lacks"
    for search_path in needs.search_paths:
        yield f"has the search path {search_path}"
