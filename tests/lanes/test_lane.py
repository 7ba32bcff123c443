"""A lane's sm90 bundle, installed, on its own runtime and with no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.runfiles import runfile

# What a few models import, and upstream's own install lacks too.
NOT_REQUIRED_UPSTREAM = "No module named '(timm|terratorch|vllm)'"
# What the engine defines, or takes from Triton, only where it finds a GPU.
ONLY_WITH_A_GPU = (
    "cannot import name '(compile_flash_attn_varlen_func_from_specs|causal_conv1d_fn)'"
    "|'triton.language' has no attribute 'nvidia'|only supported on NVIDIA and AMD GPUs"
)
FAILING = {
    "sglang": "bailing_moe_linear bailing_moe_nextn falcon_mamba mamba",
    "vllm": "Dots3NoteForCausalLM Dots3NoteMTPModel KananaVForConditionalGeneration Terratorch",
    "vllm_0_22": """HCXVisionForCausalLM KananaVForConditionalGeneration PrithviGeoSpatialMAE
        Terratorch""",
    "vllm_0_35": """Dots3NoteForCausalLM Dots3NoteMTPModel Inkling2DSparkModel
        Inkling2ForConditionalGeneration Inkling2LoopForConditionalGeneration
        KananaVForConditionalGeneration MistralLarge4DSparkModel MistralLarge4ForCausalLM
        Terratorch""",
}
NO_COMPILES = {
    "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
    "FLASHINFER_DISABLE_JIT": "1",
    "SGLANG_CRASH_ON_JIT_COMPILE": "1",
}


def test_pip_finds_every_requirement_met(installed):
    command = [sys.executable, "-m", "pip", "--python", installed.environment.python, "check"]
    said = subprocess.run(command, capture_output=True, text=True, check=False)
    assert said.stdout.strip() == "No broken requirements found.", said.stderr


def test_every_registered_model_imports(installed):
    count, failed = installed.probe("models", installed.environment.engine.name)
    assert count > 150
    assert sorted(failed) == FAILING[os.environ["LANE"]].split(), failed
    for cause in failed.values():
        assert re.search(f"{NOT_REQUIRED_UPSTREAM}|{ONLY_WITH_A_GPU}", cause)


def test_the_packages_load_their_prebuilt_modules(installed):
    engine = installed.environment.engine.name
    loaded = installed.probe("modules", engine, runfile("DRIVER"), **NO_COMPILES)
    kernels = ["activation_bf16.so", "kvcache_bf16_1024.so", "rope_bf16_128.so"]
    assert loaded == [*kernels * (engine == "sglang"), "sampling.so"]


def check_sglangs_kernels(installed):
    source = installed.environment.site / "sglang/kernels/jit/csrc/elementwise/kvcache.cuh"
    kept = source.rename(source.with_suffix(".kept"))
    source.write_text(kept.read_text() + "// edited\n")
    loaded = installed.probe("modules", "sglang", runfile("DRIVER"), **NO_COMPILES)
    kept.replace(source)
    assert loaded == ["activation_bf16.so", "rope_bf16_128.so", "sampling.so"]


def check_vllms_model_infos(installed):
    folder = installed.environment.site / "vllm/model_executor/models"
    llama, fresh = installed.probe("model_info", "LlamaForCausalLM", VLLM_CACHE_ROOT="~/first")
    assert llama == fresh
    # Mistral's class derives from Llama's, and vLLM's own check sees only Mistral's file.
    kept = (folder / "llama.py").rename(folder / "llama.kept")
    (folder / "llama.py").write_text(kept.read_text() + "LlamaForCausalLM.has_noops = True\n")
    seeded, fresh = installed.probe("model_info", "MistralForCausalLM", VLLM_CACHE_ROOT="~/second")
    kept.replace(folder / "llama.py")
    assert (seeded, fresh["has_noops"]) == (None, True)


def test_nothing_prebuilt_masks_a_changed_source(installed):
    {"sglang": check_sglangs_kernels, "vllm": check_vllms_model_infos}[
        installed.environment.engine.name
    ](installed)


def test_the_engine_keeps_compiled_code_apart_by_patch_set(installed):
    engine = installed.environment.engine.name
    ask = {
        "vllm": "import vllm.envs as e; print(e.VLLM_CACHE_ROOT)",
        "sglang": "import sglang, torch._inductor.codecache as c; print(c.cache_dir())",
    }
    (wheel,) = installed.bundle.glob(f"{engine}-*.whl")
    patch_set = wheel.name.split("-")[1].rpartition(".")[2]
    assert patch_set in Path(installed.run("-c", ask[engine]).splitlines()[-1]).parts


@pytest.mark.parametrize("state", ["patched", "stock"])
def test_the_patches_work_and_the_stock_release_does_not(installed, state):
    (ours,) = installed.bundle.glob(f"{installed.environment.engine.name}-*.whl")
    wheel = ours if state == "patched" else runfile("UPSTREAM")
    installed.pytest(
        *os.environ["PATCH_TESTS"].split(), ENGINE_WHEEL=str(wheel), ENGINE_STATE=state
    )
