"""vLLM's pruned libraries against upstream's, each in a process of its own."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.runfiles import runfile

LIBRARIES = ["vllm/_C_stable_libtorch.abi3.so", "vllm/_moe_C_stable_libtorch.abi3.so"]
NATIVE = ["rms_norm", "silu_and_mul", "rotary_embedding", "moe_sum"]
# Upstream compiles these for sm80 and as PTX, and the product also for sm120.
MARLIN = ["gptq_marlin_repack", "awq_marlin_repack", "marlin_gemm"]


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    """Of upstream's libraries, of ours, and of ours when the driver may not compile PTX."""
    folder = tmp_path_factory.mktemp("libraries")
    for variable in ("VLLM_WHEEL", "VLLM_UPSTREAM"):
        zipfile.ZipFile(runfile(variable)).extractall(folder / variable, LIBRARIES)

    def start(variable, ops, **settings):
        command = [
            sys.executable,
            Path(__file__).with_name("engine_ops.py"),
            folder / variable,
            *ops,
        ]
        environment = os.environ | {"CUDA_CACHE_DISABLE": "1"} | settings
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)

    runs = [
        start("VLLM_UPSTREAM", NATIVE + MARLIN),
        start("VLLM_WHEEL", NATIVE + MARLIN),
        start("VLLM_WHEEL", [*NATIVE, MARLIN[0]], CUDA_DISABLE_PTX_JIT="1"),
    ]
    return [json.loads(run.communicate()[0].splitlines()[-1]) for run in runs]


def test_native_and_ptx_ops_give_upstreams_bits(digests):
    upstream, pruned, _ = digests
    assert not [digest for digest in upstream.values() if digest.startswith("failed")]
    assert pruned == upstream


def test_which_ops_come_from_ptx(digests):
    upstream, _, without_jit = digests
    broken = [op for op, digest in without_jit.items() if digest != upstream[op]]
    assert broken == ([] if os.environ["GPU_ARCH"].startswith("sm8") else [MARLIN[0]])
