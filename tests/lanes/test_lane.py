"""A lane's sm90 bundle, installed, on its own runtime and with no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.runfiles import runfile

# What a few models import, and upstream's own install lacks too.
NOT_REQUIRED_UPSTREAM = {}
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
    count, failed = installed.probe("models", installed.environment.engine)
    assert count > 150
    missing = {name: re.sub(r".*No module named '(\w+).*", r"\1", why) for name, why in failed.items()}
    assert missing == NOT_REQUIRED_UPSTREAM.get(os.environ["LANE"], {})


def test_the_packages_load_their_prebuilt_modules(installed):
    engine = installed.environment.engine
    loaded = installed.probe("modules", engine, runfile("DRIVER"), **NO_COMPILES)
    kernels = ["activation_bf16.so", "kvcache_bf16_1024.so", "rope_bf16_128.so"]
    assert loaded == [*kernels * (engine == "sglang"), "sampling.so"]
    if engine == "sglang":
        source = installed.environment.site / "sglang/kernels/jit/csrc/elementwise/kvcache.cuh"
        kept = source.rename(source.with_suffix(".kept"))
        source.write_text(kept.read_text() + "// edited\n")
        after = installed.probe("modules", engine, runfile("DRIVER"), **NO_COMPILES)
        kept.replace(source)
        assert set(loaded) - set(after) == {"kvcache_bf16_1024.so"}


def test_the_engine_keeps_compiled_code_apart_by_patch_set(installed):
    engine = installed.environment.engine
    ask = {
        "vllm": "import vllm.envs as e; print(e.VLLM_CACHE_ROOT)",
        "sglang": "import sglang; from torch._inductor.runtime.cache_dir_utils import *; print(cache_dir())",
    }
    (wheel,) = installed.bundle.glob(f"{engine}-*.whl")
    patch_set = wheel.name.split("-")[1].rpartition(".")[2]
    assert patch_set in Path(installed.run("-c", ask[engine]).splitlines()[-1]).parts


@pytest.mark.parametrize("state", ["patched", "stock"])
def test_the_patches_work_and_the_stock_release_does_not(installed, state):
    (ours,) = installed.bundle.glob(f"{installed.environment.engine}-*.whl")
    wheel = ours if state == "patched" else runfile("UPSTREAM")
    installed.pytest(*os.environ["PATCH_TESTS"].split(), ENGINE_WHEEL=str(wheel), ENGINE_STATE=state)
