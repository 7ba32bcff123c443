"""Every compiled extension against upstream's binary, without a GPU."""

import json
import subprocess
import sys

import pytest
from support.compiled import compiled_wheel, registered
from support.runfiles import runfile

EXTENSIONS = ["_C", "_C_stable_libtorch", "_moe_C", "cumem_allocator", "spinloop"]


@pytest.mark.parametrize("name", EXTENSIONS)
def test_it_has_upstreams_ops_and_schemas(name, tmp_path):
    upstream = registered(runfile("VLLM_UPSTREAM"), name, tmp_path / "upstream")
    ours = registered(compiled_wheel(), name, tmp_path / "ours")
    # No registry has QuTLASS, whose kernels are for Blackwell.
    upstream = {op: entry for op, entry in upstream.items() if not op.startswith("_qutlass_C::")}
    assert upstream
    assert {op: entry[:1] for op, entry in ours.items()} == {
        op: entry[:1] for op, entry in upstream.items()
    }
    # Upstream's binary also implements ops for other architectures.
    assert all(set(ours[op]) <= set(entry) for op, entry in upstream.items())


def test_inspect_says_where_each_binary_came_from():
    command = [sys.executable, "-m", "enginekiln", "inspect", compiled_wheel(), "--json"]
    report = json.loads(subprocess.check_output(command))
    origins = {library["path"]: library["origin"] for library in report["libraries"]}
    assert {origins.pop(f"vllm/{name}.abi3.so") for name in EXTENSIONS} == {"compiled"}
    assert "pruned" in origins.values()
    assert "compiled" not in origins.values()
