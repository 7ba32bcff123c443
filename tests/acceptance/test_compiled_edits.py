"""Edits of vLLM's CUDA, through real Bazel. The first run compiles all of `_moe_C`."""

import json
import re
import secrets
import sys
import time
import zipfile

import pytest
from support.toy import diff

from enginekiln.build.native.choice import native_sources
from enginekiln.gpu import fatbin
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.lane import find_lane
from enginekiln.lanes.releases import open_release
from enginekiln.patches.patching import PatchedTree

WHEEL, LIBRARY = "//:vllm_0_22_wheel_sm90", "vllm/_moe_C.abi3.so"
NATIVE = "@vllm_0_22_native_sm90//:"
# The wheel's own configuration, so that both targets share their compiles.
FLAGS = ("-c", "opt", "--cuda_arch=sm90")
KERNEL, STORE = "csrc/moe/moe_align_sum_kernels.cu", "out[token_idx * d + idx] = x;"
HEADER = "csrc/moe/dsv3_router_gemm_utils.h"


@pytest.fixture(scope="module")
def stock():
    with open_release(find_lane("vllm_0_22").release) as base:
        sources = native_sources(PatchedTree(base))
    return {path: sources[path].decode() for path in (KERNEL, HEADER, "CMakeLists.txt")}


@pytest.fixture
def cached(clone):
    checkout = clone("cached")
    (checkout.root / "user.bazelrc").unlink()
    return checkout


@pytest.fixture
def timed(capsys):
    def run(what, work):
        started = time.monotonic()
        result = work()
        with capsys.disabled():
            print(f"\n{what}: {time.monotonic() - started:.0f} s", file=sys.stderr)
        return result

    return run


def compiles(checkout):
    """Builds the wheel, and returns the sources that Bazel found out of date."""
    log = checkout.root / "explained"
    checkout.run("tools/bazel", "build", *FLAGS, f"--explain={log}", WHEEL)
    return sorted(re.findall(r"Executing action 'Compiling \S*?(csrc/[\w/.]+)", log.read_text()))


def gpu_code(wheel):
    library = zipfile.ZipFile(wheel).read(LIBRARY)
    found = fatbin.containers(library, LIBRARY)
    assert all(container.serving(parse_arch("sm90")) for container in found)
    return [library[container.body.start : container.body.stop] for container in found]


def write_patch(checkout, text):
    folder = checkout.root / "patches/vllm_0_22"
    if not (folder / "mine.patch").exists():
        with (folder / "series").open("a") as series:
            series.write("mine.patch\n")
    (folder / "mine.patch").write_text(text)


def test_an_edit_recompiles_only_its_dependents(cached, stock, timed):
    cached.run("tools/bazel", "build", *FLAGS, NATIVE + "_moe_C")

    def edit(factor):
        # No cache may know the result.
        store = STORE.replace("= x;", f"= x * scalar_t({factor});  // {secrets.token_hex(8)}")
        patch = diff(KERNEL, stock[KERNEL], stock[KERNEL].replace(STORE, store))
        write_patch(cached, patch)
        return patch

    edit(2)
    assert compiles(cached) == [KERNEL]
    first = cached.build(WHEEL, *FLAGS)
    with zipfile.ZipFile(first) as wheel:
        (manifest,) = (name for name in wheel.namelist() if name.endswith("enginekiln.json"))
        files = json.loads(wheel.read(manifest))["changed_files"]
    assert [file["path"] for file in files if file["origin"] == "compiled"] == [LIBRARY]
    doubled = gpu_code(first)

    patch = edit(3)
    assert timed("a kernel edit", lambda: compiles(cached)) == [KERNEL]
    tripled = gpu_code(cached.build(WHEEL, *FLAGS))
    assert sum(old != new for old, new in zip(doubled, tripled, strict=True)) == 1

    comment = f"// {secrets.token_hex(8)}\n"
    write_patch(cached, patch + diff(HEADER, stock[HEADER], comment + stock[HEADER]))
    users = [f"csrc/moe/dsv3_router_gemm_{part}.cu" for part in ("bf16_out", "entry", "float_out")]
    assert timed("a header edit", lambda: compiles(cached)) == users


def test_a_new_enginekiln_derives_the_targets_again(cached):
    query = ("tools/bazel", "query", f"attr(gpu_code, sm_1234, {NATIVE}all)")
    assert NATIVE not in cached.run(*query).stdout
    with (cached.root / "python/enginekiln/fatbin.py").open("a") as module:
        module.write('serving_targets = lambda *_: ["sm_1234"]\n')
    assert f"{NATIVE}_moe_C/moe.moe_align_sum_kernels.cu" in cached.run(*query).stdout


def test_an_uncached_checkout_compiles_the_same_bytes(cached, clone, stock):
    build_file = stock["CMakeLists.txt"]
    # Marlin takes four fifths of the time.
    without_marlin = build_file.replace("if (MARLIN_MOE_OTHER_ARCHS)", "if (FALSE)")
    libraries = []
    for checkout in (cached, clone("somewhere else")):
        write_patch(checkout, diff("CMakeLists.txt", build_file, without_marlin))
        libraries.append(checkout.build(NATIVE + "_moe_C.abi3.so", *FLAGS).read_bytes())
    assert libraries[0] == libraries[1]
    assert b"moe_sum_kernel" in libraries[0]
    assert b"marlin_moe_wna16" not in libraries[0]
