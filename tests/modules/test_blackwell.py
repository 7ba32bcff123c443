"""The module sets for sm120 and sm121, with no GPU.

This uses the user's own cache, so a run that was stopped goes on where it was.
"""

import json
import os
import subprocess
import sys
import zipfile
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage

import pytest
from support.modules import Modules, compiles
from support.runfiles import install, runfile

from enginekiln.engines.flashinfer import FP4_GEMM_SM120
from enginekiln.gpu.arch import gpu_code, parse_arch, parse_archs
from enginekiln.pipeline.graph.prebuild import wheels_with_modules
from enginekiln.pipeline.runner import local_runner
from enginekiln.steps.compiler import JOB

SETS = ("fp8", "fp8-kv", "nvfp4", "moe", "deepseek-v4")
MOE = "cutlass_fused_moe_sm120"
TYPES = "torch.bfloat16, torch.float8_e4m3fn"
# As vLLM asks for them, for Qwen3-8B and Qwen3-32B.
CALLS = [
    f"flashinfer.jit.attention.modules.gen_batch_prefill_module('fa2', {TYPES}, torch.bfloat16, "
    "torch.int32, 128, 128, 0, False, False, False)",
    f"flashinfer.jit.xqa.gen_xqa_module({TYPES}, 16, 128, 4, False, torch.bfloat16, 1, False)",
    f"flashinfer.jit.xqa.gen_xqa_module({TYPES}, 16, 128, 8, False, torch.bfloat16, 1, False)",
    "flashinfer.jit.gemm.core.gen_gemm_sm120_module_cutlass_fp4()",
]


@pytest.fixture
def runner():
    with local_runner() as made:
        yield made


@pytest.mark.parametrize(("cpu", "arch"), [("x86_64", "sm120"), ("aarch64", "sm121")])
@pytest.mark.parametrize("lane", ["vllm", "vllm_0_22", "vllm_0_35", "sglang"])
def test_every_set_is_described(runner, capsys, lane, cpu, arch):
    sets = SETS[:-1] if lane == "vllm_0_22" else SETS
    modules = Modules(runner, lane, *sets, cpu=cpu)
    modules.check(arch)
    links = modules.links(arch)
    assert "not prebuilt" not in capsys.readouterr().err
    assert {"gemm", "fp4_gemm_cutlass_sm120", "fused_moe_120"} <= links.keys()
    assert ("sparse_mla_sm120" in links) == ("deepseek-v4" in sets)
    assert any("dtype_kv_e4m3" in name for name in links)
    for link in links.values():
        for name, step in compiles(link).items():
            with zipfile.ZipFile(runner.path(step.arguments["job"])) as job:
                ((source, flags),) = json.loads(job.read(JOB))["commands"]
                assert source in job.namelist()
            codes = {flag.rpartition("=")[2] for flag in flags if flag.startswith("-gencode")}
            assert codes <= {"sm_120f", f"sm_{arch[2:]}a"}
            assert bool(codes) == name.endswith(".cu")


def peak_gb(runner, step, out):
    """Compile in a new process, and return the most memory that one of its programs took."""
    context = get_context("fork")
    results = context.SimpleQueue()

    def measure():
        runner.call(step, out)
        results.put(getrusage(RUSAGE_CHILDREN).ru_maxrss / (1 << 20))

    runner.prepare(step)
    # Unpacking these must not count.
    runner.tool("cuda")
    runner.tool("gcc")
    process = context.Process(target=measure)
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


@pytest.mark.parametrize(
    ("module", "arch", "source"),
    [
        (MOE, "sm120", "cutlass_kernel_file_gemm_grouped_sm120_M128_BS_group0.generated.cu"),
        (MOE, "sm120", "cutlass_kernel_file_gemm_grouped_sm80_M128_group1.generated.cu"),
        (MOE, "sm120", "cutlass_kernel_file_gemm_sm90_M128_group0.generated.cu"),
        (MOE, "sm120", "cutlass_fused_moe_instantiation.cu"),
        (MOE, "sm120", "moe_gemm_kernels_bf16_bf16.cu"),
        (MOE, "sm120", "cutlass_heuristic.cpp"),
        (FP4_GEMM_SM120, "sm120", "fp4_gemm_cutlass___nv_bfloat16_128_128_128.cu"),
        (CALLS[0], "sm120", "batch_prefill_paged_kernel_mask_1.cu"),
        (CALLS[1], "sm120", "mha.cu"),
        ("batch_prefill_bf16_128_fa3", "sm90", "batch_prefill_paged_sm90_kernel_mask_1.cu"),
        ("sampling", "sm120", "sampling.cu"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_source_compiles_within_its_memory(runner, tmp_path, capsys, module, arch, source):
    *_, link = Modules(runner, "vllm", module).links(arch).values()
    step = compiles(link)[source]
    peak = peak_gb(runner, step, tmp_path)
    with capsys.disabled():
        print(f"\n{source} took {peak:.2f} of {step.memory_gb} GiB")
    assert (tmp_path / step.output.file).read_bytes().startswith(b"\x7fELF")
    assert 0.05 < peak < step.memory_gb


def test_flashinfer_loads_fp8_kv_and_the_fp4_product(runner, tmp_path):
    modules = Modules(runner, "vllm", "fp8-kv", FP4_GEMM_SM120)
    # Assembling the wheel audits it.
    (wheel,) = wheels_with_modules(modules.choice, modules.package, parse_archs("sm120"))
    site = install(runner.path(wheel), tmp_path / "site")
    libraries = {path.name: path for path in site.glob("flashinfer/data/aot/*/*.so")}
    for name, path in libraries.items():
        assert any(each.serving(parse_arch("sm120")) for each in gpu_code(path.read_bytes(), name))
    variables = {
        "HOME": str(tmp_path),
        "FLASHINFER_CUDA_ARCH_LIST": "12.0f",
        "FLASHINFER_DISABLE_JIT": "1",
    }
    probe = Path(__file__).parent.parent / "support/probes/aot.py"
    command = [sys.executable, "-P", probe, site, runfile("DRIVER"), *CALLS]
    loaded = subprocess.check_output(command, env=os.environ | variables).splitlines()[-1]
    assert len(libraries) == len(CALLS) + 1
    assert json.loads(loaded) == sorted(libraries.keys() - {"sampling.so"})
