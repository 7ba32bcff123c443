"""Edits of vLLM's CUDA, through real Bazel and the command line."""

import re
import secrets
import sys

import pytest
from support import toy
from support.toy_extension import LIBRARY, Upstream

from enginekiln.lanes.recipe import find_lane
from enginekiln.lanes.releases import open_release
from enginekiln.patches.patching import PatchedTree
from enginekiln.steps.native.cmake_targets import native_sources

FOLDER = "csrc/libtorch_stable/"
KERNEL, HEADER = FOLDER + "activation_kernels.cu", FOLDER + "async_util.cuh"


@pytest.fixture(scope="module")
def commented():
    """Gives a patch to one file, whose result no cache knows."""
    with open_release(find_lane("vllm").release) as base:
        stock = native_sources(PatchedTree(base))

    def patch(path):
        text = stock[path].decode()
        return toy.diff(path, text, f"// {secrets.token_hex(8)}\n{text}")

    return patch


def write_patch(checkout, text):
    folder = checkout.root / "patches/vllm"
    if not (folder / "mine.patch").exists():
        with (folder / "series").open("a") as series:
            series.write("mine.patch\n")
    (folder / "mine.patch").write_text(text)


def compiles(checkout, wheel):
    """Builds it, and returns the sources that Bazel found out of date."""
    log = checkout.root / "explained"
    checkout.run("tools/bazel", "build", f"--explain={log}", wheel)
    return sorted(re.findall(r"Executing action 'Compiling (csrc/[\w/.]+)", log.read_text()))


def test_an_edit_recompiles_only_its_dependents(clone, commented):
    checkout, wheel, other = clone(), "//:vllm_wheel_sm90", FOLDER + "cuda_view.cu"
    write_patch(checkout, (patch := commented(other)) + commented(KERNEL))
    assert compiles(checkout, wheel) == [KERNEL, other]
    write_patch(checkout, patch + commented(HEADER))
    assert compiles(checkout, wheel) == [KERNEL, FOLDER + "fused_qknorm_rope_kernel.cu"]


@pytest.mark.parametrize(("arch", "cpu"), [("sm120", "x86_64"), ("sm121", "aarch64")])
def test_two_checkouts_and_the_command_line_give_the_same_bytes(clone, commented, arch, cpu):
    patch, wheels = commented(KERNEL), []
    for checkout in (clone("first"), clone("somewhere else", cached=False)):
        write_patch(checkout, patch)
        wheels.append(checkout.build(f"//:vllm_wheel_{arch}" + "_aarch64" * (cpu == "aarch64")))
    command = ("-m", "enginekiln", "build", "vllm", "--arch", arch, "--cpu", cpu, "-o", "out")
    checkout.run(sys.executable, *command, PYTHONPATH=":".join(sys.path))
    wheels += checkout.root.glob("out/*.whl")
    assert len({(wheel.name, wheel.read_bytes()) for wheel in wheels}) == 1
    assert [item["sources"] for item in toy.manifest(wheels[2])["rebuilt"]] == [[KERNEL]]


def test_bazel_and_the_command_line_compile_ptx_to_the_same_bytes(clone, tmp_path):
    """On the toy extension, as a real release's PTX takes most of an hour."""
    checkout, upstream = clone(), Upstream(tmp_path / "upstream")
    base = toy.write_wheel(checkout.root, toy.PACKAGE | {LIBRARY: upstream.link(upstream.objects)})

    def run(*words):
        return checkout.run(
            sys.executable, "-m", "enginekiln", *words, PYTHONPATH=":".join(sys.path)
        )

    run("pin", "toy", base)
    wheel = checkout.build("//:toy_wheel_sm120", "--compile_ptx")
    run("build", "toy", "--arch", "sm120", "--compile-ptx", "-o", "out")
    assert (checkout.root / "out" / wheel.name).read_bytes() == wheel.read_bytes()
    assert "3 native, 0 through PTX, 1 without" in run("inspect", wheel).stdout
