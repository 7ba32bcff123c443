"""The `vllm` lane and YuE2 for the DGX Spark, built on x86_64 and run under qemu-user."""

import json
import os
import subprocess
import sys

import pytest
from support.runfiles import runfile

from enginekiln.base.derived import sha256_of
from enginekiln.base.folders import cache_folder
from enginekiln.fetch.toolchains import installed


def hashes(*paths):
    return {path.name: sha256_of(path) for path in paths}


@pytest.mark.parametrize("command", ["build", "bundle"])
def test_the_command_line_gives_bazels_bytes(command, tmp_path):
    words = [command, "vllm", "--arch=sm121", "--cpu=aarch64", "-o", tmp_path]
    subprocess.run([sys.executable, "-m", "enginekiln", *words], check=True)
    expected = [runfile("WHEEL")] if command == "build" else runfile("BUNDLE").iterdir()
    assert hashes(*tmp_path.iterdir()) == hashes(*expected)


def test_so_does_the_command_line_of_an_arm_machine(builder, tmp_path):
    # Only the downloads are shared, so that it does all the work itself.
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/repository").symlink_to(cache_folder() / "repository")
    words = ["build", "vllm", "--arch=sm121", "-o", tmp_path / "out"]
    builder.run("-P", "-m", "enginekiln", *words, ENGINEKILN_CACHE=str(tmp_path / "cache"))
    assert hashes(*tmp_path.glob("out/*")) == hashes(runfile("WHEEL"))


def test_pip_finds_every_requirement_met(served):
    assert served.run("-c", "import os; print(os.uname().machine)") == "aarch64\n"
    assert served.run("-m", "pip", "check").strip() == "No broken requirements found."


def test_the_patched_modules_import(served):
    (manifest,) = served.environment.site.glob("vllm-*.dist-info/enginekiln.json")
    changed = json.loads(manifest.read_text())["changed_files"]
    paths = [file["path"] for file in changed if file["origin"] == "patched"]
    assert paths
    served.run("-c", "import " + ", ".join(p.removesuffix(".py").replace("/", ".") for p in paths))


@pytest.mark.parametrize(("state", "wheel"), [("patched", "WHEEL"), ("stock", "UPSTREAM")])
def test_the_patches_work_and_the_stock_release_does_not(served, state, wheel):
    tests = os.environ["PATCH_TESTS"].split()
    served.pytest(*tests, ENGINE_WHEEL=str(runfile(wheel)), ENGINE_STATE=state)


def test_flashinfer_loads_its_prebuilt_module(served, tmp_path):
    gcc = installed("gcc_aarch64") / "bin/aarch64-conda-linux-gnu-gcc"
    empty = ["-shared", "-nostdlib", "-xc", os.devnull, "-Wl,-soname,libcuda.so.1"]
    subprocess.run([gcc, *empty, "-o", tmp_path / "driver"], check=True)
    variables = {"FLASHINFER_CUDA_ARCH_LIST": "12.1a", "FLASHINFER_DISABLE_JIT": "1"}
    assert served.probe("modules", "vllm", tmp_path / "driver", **variables) == ["sampling.so"]


def test_what_x86_64_found_out_about_a_model_holds_here(served):
    seeded, fresh = served.probe("model_info", "LlamaForCausalLM")
    assert seeded == fresh


def test_yue2s_libraries_load_and_check_their_arguments(served):
    served.pytest("yue2/test_loading.py", YUE2_WHEEL=str(runfile("YUE2_WHEEL")))
