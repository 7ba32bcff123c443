"""What is derived from two real releases' build files, and what a patch then makes stale."""

import functools
import os
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from support import toy
from support.runfiles import runfile

from enginekiln.base.errors import InputError
from enginekiln.engines.sdist import index_sdist
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import ARCHITECTURES, parse_arch
from enginekiln.gpu.nvidia import fatbin
from enginekiln.lanes.target import Target
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.patching import PatchedTree
from enginekiln.patches.series import Patch
from enginekiln.steps.native.cmake import Tools, configure
from enginekiln.steps.native.cmake_targets import CMakeTargets, native_sources
from enginekiln.steps.native.joining.library import Library
from enginekiln.steps.plan import make_plan
from enginekiln.wheels.archive import Archive
from enginekiln.wheels.wheel import Wheel

MOE_KERNEL = "csrc/moe/moe_align_sum_kernels.cu"


@pytest.fixture(autouse=True)
def _one_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENGINEKILN_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@functools.cache
def base(lane):
    indexed = Path(tempfile.mkdtemp(dir=os.environ["TEST_TMPDIR"]), "sdist.zip")
    index_sdist(runfile(f"{lane}_SDIST"), indexed)
    return SourceTree(Wheel(runfile(f"{lane}_WHEEL")), Archive(indexed))


def sources(lane):
    return native_sources(PatchedTree(base(lane)))


def tools():
    return Tools(runfile("CMAKE").parents[3])


def plan(changes, lane="OLD"):
    """For a patch that appends to each file."""
    text = ""
    for path, added in changes.items():
        before = (file := base(lane).get(path)) and file.data.decode()
        text += toy.diff(path, before, (before or "") + added.decode())
    patch = Patch("my.patch", "my.patch", read_diff(text.encode(), "my.patch"))
    return make_plan(base(lane), [patch], Target(), lambda: tools().site).accepted()


def stale(changes, lane="OLD"):
    return plan(changes, lane).stale


@pytest.mark.parametrize("extension", ["_C", "_C_stable_libtorch", "_moe_C"])
@pytest.mark.parametrize("arch", ["sm90", "sm120"])
def test_files_get_the_targets_that_upstreams_binary_has(extension, arch):
    gpu = parse_arch(arch)
    with zipfile.ZipFile(runfile("OLD_WHEEL")) as wheel:
        found = fatbin.containers(wheel.read(f"vllm/{extension}.abi3.so"), extension)
    upstream = Counter(str(image) for c in found if (image := c.chosen(gpu)))
    units = configure(sources("OLD"), ARCHITECTURES, tools()).extensions[extension]
    codes = (unit.gpu_code or ["compute_75"] for unit in units if unit.source.endswith(".cu"))
    derived = Counter(kept for code in codes if (kept := fatbin.chosen_target(code, gpu)))
    qutlass = Counter({"sm_120f": 6 * ((extension, arch) == ("_C", "sm120"))})
    assert derived + qutlass == upstream


def test_the_ops_of_other_repositories_are_named_as_missing():
    survey = CMakeTargets(sources("OLD"), tools(), {})
    lacks = {name: parts for name in survey.extensions if (parts := survey.external_projects(name))}
    assert lacks == {"_C": [("qutlass", ["sm100", "sm120", "sm121"])]}


@pytest.mark.parametrize(
    ("path", "extensions"),
    [
        (MOE_KERNEL, ["_moe_C"]),
        ("csrc/moe/moe_wna16_utils.h", ["_moe_C"]),
        ("csrc/attention/attention_kernels.cuh", ["_C"]),
        ("csrc/cuda_utils_kernels.cu", ["_C", "_C_stable_libtorch"]),
        ("csrc/spinloop.cpp", ["spinloop"]),
    ],
)
def test_a_source_makes_its_users_stale(path, extensions):
    assert stale({path: b"\n// edited\n"}) == extensions


def ways(changes, lane="OLD"):
    return {n: (r.way, r.sources) for n, r in plan(changes, lane).native.rebuilt.items()}


def test_a_build_file_that_adds_a_source_makes_no_other_stale():
    listed = b"\ntarget_sources(_moe_C PRIVATE csrc/moe/new.cu)\n"
    changes = {"CMakeLists.txt": listed, "csrc/moe/new.cu": b"// new\n"}
    assert ways(changes) == {"_moe_C": ("joined", ["csrc/moe/new.cu"])}


@pytest.mark.parametrize(
    ("lane", "extension", "path"),
    [
        ("OLD", "_C", "csrc/sampler.cu"),
        ("OLD", "_C_stable_libtorch", "csrc/libtorch_stable/layernorm_kernels.cu"),
        ("NEW", "_C_stable_libtorch", "csrc/libtorch_stable/quantization/activation_kernels.cu"),
        ("NEW", "_moe_C_stable_libtorch", "csrc/libtorch_stable/moe/moe_align_sum_kernels.cu"),
    ],
)
def test_upstreams_real_binaries_can_be_joined(lane, extension, path):
    changes = plan({path: b"\n"}, lane).native
    assert (changes.rebuilt[extension].way, changes.rebuilt[extension].sources) == (
        "joined",
        [path],
    )
    data = base(lane).wheel.read(f"vllm/{extension}.abi3.so")
    library = Library(data, extension, "x86_64", list(changes.stock.extensions[extension]))
    assert 0 < len(library.shared_functions_of([path])) < len(library.shared) / 2


def test_a_header_reaches_each_source_that_includes_it():
    users = [f"csrc/moe/dsv3_router_gemm_{part}.cu" for part in ("bf16_out", "entry", "float_out")]
    way, reached = ways({"csrc/moe/dsv3_router_gemm_utils.h": b"\n"})["_moe_C"]
    assert (way, sorted(reached)) == ("joined", users)


@pytest.mark.parametrize(
    ("lane", "path", "cause"),
    [
        ("OLD", "csrc/moe/new.cu", "no extension lists. Add it to CMakeLists.txt"),
        ("OLD", "csrc/rocm/attention.cu", "only csrc/rocm/attention.cu and other files"),
        ("OLD", "cmake/external_projects/flashmla.cmake", "into flashmla.*another repository"),
    ],
)
def test_what_cannot_reach_a_binary_is_refused(lane, path, cause):
    with pytest.raises(InputError, match=f"my.patch .*{cause}"):
        stale({path: b"\n"}, lane)


def plan_with_setting(line, lane):
    """For a patch that adds a line to CMakeLists.txt, before any extension is defined."""
    before = base(lane).get("CMakeLists.txt").data.decode()
    anchor = "get_torch_gpu_compiler_flags(VLLM_GPU_FLAGS ${VLLM_GPU_LANG})\n"
    text = toy.diff("CMakeLists.txt", before, before.replace(anchor, f"{anchor}{line}\n"))
    patch = Patch("my.patch", "my.patch", read_diff(text.encode(), "my.patch"))
    return make_plan(base(lane), [patch], Target(), lambda: tools().site)


@pytest.mark.parametrize(
    ("lane", "line", "flag"),
    [
        ("OLD", "list(APPEND VLLM_GPU_FLAGS --fmad=false)", "--fmad=false"),
        ("NEW", 'string(APPEND CMAKE_CUDA_FLAGS " -lineinfo")', "-lineinfo"),
        ("NEW", "set(CMAKE_CXX_FLAGS_RELEASE -O1)", "-O1"),
        ("NEW", "add_compile_options(-fno-inline)", "-fno-inline"),
        ("NEW", "add_compile_definitions(CUTLASS_DEBUG=1)", "-DCUTLASS_DEBUG=1"),
    ],
)
def test_a_flag_that_flashmla_would_miss_is_refused(lane, line, flag):
    refusal = plan_with_setting(line, lane).refusal
    assert f"with my.patch, the build files change {flag} for the whole project" in refusal


@pytest.mark.parametrize(
    "line",
    [
        "list(APPEND VLLM_GPU_FLAGS -DENABLE_MINE=1)",
        "add_compile_definitions(ENABLE_MINE=1)",
        "add_definitions(-DENABLE_MINE=1)",
    ],
)
def test_a_switch_for_the_engines_own_kernels_reaches_them(line):
    changes = plan_with_setting(line, "OLD").accepted().native
    assert MOE_KERNEL in changes.rebuilt["_moe_C"].sources
    assert "-DENABLE_MINE=1" in changes.patched.extensions["_moe_C"][MOE_KERNEL].command.options


def test_a_flag_for_one_extension_is_compiled():
    line = b"\ntarget_compile_options(_moe_C PRIVATE -lineinfo)\n"
    assert stale({"CMakeLists.txt": line}) == ["_moe_C"]


def test_each_setting_of_a_target_that_no_command_would_get_is_refused():
    lines = {
        "COMPILE_FEATURES": "target_compile_features(_moe_C PRIVATE cuda_std_20)",
        "CUDA_ARCHITECTURES": "set_property(TARGET _moe_C PROPERTY CUDA_ARCHITECTURES 121)",
        "CUDA_STANDARD": "set_property(TARGET _moe_C PROPERTY CUDA_STANDARD 23)",
        "HEADER_FILE_ONLY": f"set_property(SOURCE {MOE_KERNEL} PROPERTY HEADER_FILE_ONLY ON)",
        "LANGUAGE": "set_property(SOURCE csrc/moe/torch_bindings.cpp PROPERTY LANGUAGE CUDA)",
        "PRECOMPILE_HEADERS": "target_precompile_headers(_moe_C PRIVATE csrc/ops.h)",
    }
    with pytest.raises(InputError, match=f"my.patch, .* change {', '.join(lines)} for _moe_C,"):
        stale({"CMakeLists.txt": "\n".join(["", *lines.values(), ""]).encode()})


def test_each_setting_of_the_project_that_no_command_would_get_is_refused():
    lines = {
        "CMAKE_BUILD_TYPE": "set(CMAKE_BUILD_TYPE Debug)",
        "CMAKE_MODULE_LINKER_FLAGS": "set(CMAKE_MODULE_LINKER_FLAGS -lm)",
        "CUDA_SEPARABLE_COMPILATION": "set(CMAKE_CUDA_SEPARABLE_COMPILATION ON)",
        "CXX_VISIBILITY_PRESET": "set(CMAKE_CXX_VISIBILITY_PRESET hidden)",
        "LINK_LIBRARIES": "link_libraries(m)",
        "add_definitions": "add_definitions(-ffast-math)",
    }
    refusal = plan_with_setting("\n".join(lines.values()), "NEW").refusal
    assert f"the build files change {', '.join(lines)} for _" in refusal


def test_an_unused_file_is_refused_beside_a_used_one_unless_it_is_another_devices():
    assert stale({MOE_KERNEL: b"\n", "csrc/rocm/attention.cu": b"\n"}) == ["_moe_C"]
    with pytest.raises(InputError, match=r"custom_all_reduce_test\.cu, which goes into none"):
        stale({MOE_KERNEL: b"\n", "csrc/custom_all_reduce_test.cu": b"\n"})


def test_the_extensions_without_gpu_code_can_be_compiled():
    edited = [f"csrc/{name}.cpp" for name in ("cumem_allocator", "fs_io", "spinloop")]
    assert stale(dict.fromkeys(edited, b"\n"), "NEW") == ["cumem_allocator", "fs_io_C", "spinloop"]


def test_broken_build_files_are_reported_in_cmakes_words():
    with pytest.raises(InputError, match=r"(?s)CMakeLists.txt.*no_such_command"):
        stale({"CMakeLists.txt": b"\nno_such_command()\n"})


def test_a_hunk_for_another_device_is_left_out_unless_cuda_code_includes_it():
    header = "csrc/cpu/cpu_types.hpp"
    (step,) = plan({"vllm/envs.py": b"X = 1\n", header: b"\n"}, "NEW").outcomes
    assert (list(step.left_out), step.compiled) == ([header], ())
    (step,) = plan({"csrc/spinloop.cpp": b'#include "cpu/cpu_types.hpp"\n', header: b"\n"}).outcomes
    assert (step.left_out, step.compiled) == ({}, ("spinloop",))
