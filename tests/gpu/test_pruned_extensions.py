"""vLLM's pruned libraries against upstream's, each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from support.runfiles import runfile

LIBRARIES = ["vllm/_C_stable_libtorch.abi3.so", "vllm/_moe_C_stable_libtorch.abi3.so"]
NATIVE = ["rms_norm", "silu_and_mul", "rotary_embedding", "moe_sum"]
# Upstream compiles these for sm80 and as PTX, and the product also for sm120.
MARLIN = ["gptq_marlin_repack", "awq_marlin_repack", "marlin_gemm"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    for variable in ("VLLM_WHEEL", "VLLM_UPSTREAM"):
        zipfile.ZipFile(runfile(variable)).extractall(folder / variable, LIBRARIES)

    def run_ops(variable, ops, **environment):
        command = [sys.executable, Path(__file__).with_name("engine_ops.py"), folder / variable, *ops]
        output = subprocess.check_output(command, env=os.environ | {"CUDA_CACHE_PATH": str(tempfile.mkdtemp(dir=folder))} | environment)
        return json.loads(output.splitlines()[-1])

    return run_ops


def test_native_and_ptx_ops_give_upstreams_bits(run):
    expected = run("VLLM_UPSTREAM", NATIVE + MARLIN)
    assert not [digest for digest in expected.values() if digest.startswith("failed")]
    assert run("VLLM_WHEEL", NATIVE + MARLIN) == expected


def test_which_ops_come_from_ptx(run):
    digests = run("VLLM_WHEEL", [*NATIVE, MARLIN[0]], CUDA_DISABLE_PTX_JIT="1")
    failed = [op for op, digest in digests.items() if digest.startswith("failed")]
    assert failed == ([] if os.environ["GPU_ARCH"].startswith("sm8") else [MARLIN[0]])
