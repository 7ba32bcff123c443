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
LIBRARIES += ["vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so"]
NATIVE = ["rms_norm", "silu_and_mul", "rotary_embedding", "moe_sum"]
# Upstream compiles these for sm80 and as PTX, and Marlin's product also for sm120.
PTX = ["gptq_marlin_repack", "awq_marlin_repack", "marlin_gemm", "flash_attention_2"]


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    """Of upstream's libraries and ours, and of ours in two builds when no PTX may be compiled."""
    folder = tmp_path_factory.mktemp("libraries")
    for variable in ("VLLM_WHEEL", "VLLM_UPSTREAM", "VLLM_WITH_CUBINS"):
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
        start("VLLM_UPSTREAM", NATIVE + PTX),
        start("VLLM_WHEEL", NATIVE + PTX),
        start("VLLM_WHEEL", [*NATIVE, PTX[0]], CUDA_DISABLE_PTX_JIT="1"),
        start("VLLM_WITH_CUBINS", NATIVE + PTX, CUDA_DISABLE_PTX_JIT="1"),
    ]
    results = [json.loads(run.communicate()[0].splitlines()[-1]) for run in runs]
    print("First calls, with PTX and with cubins:", results[1]["seconds"], results[3]["seconds"])
    return [result["digests"] for result in results]


def test_native_and_ptx_ops_give_upstreams_bits(digests):
    upstream, pruned, *_ = digests
    assert not [digest for digest in upstream.values() if digest.startswith("failed")]
    assert pruned == upstream


def test_which_ops_come_from_ptx(digests):
    upstream, _, without_jit, _ = digests
    broken = [op for op, digest in without_jit.items() if digest != upstream[op]]
    assert broken == ([] if os.environ["GPU_ARCH"].startswith("sm8") else [PTX[0]])


def test_compiled_ptx_gives_upstreams_bits_with_the_drivers_compiler_off(digests):
    upstream, *_, with_cubins = digests
    assert with_cubins == upstream
