"""What is derived from two real releases' build files, and what a patch then makes stale."""

import functools
import zipfile
from collections import Counter

import pytest
from support.runfiles import runfile

from enginekiln.base.errors import InputError
from enginekiln.build.native import choice
from enginekiln.build.native.cmake import Tools, derive
from enginekiln.build.native.sources import read_sdist
from enginekiln.gpu import fatbin
from enginekiln.gpu.arch import ARCHITECTURES, parse_arch

MOE_KERNEL = "csrc/moe/moe_align_sum_kernels.cu"


@pytest.fixture(autouse=True)
def _one_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENGINEKILN_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@functools.cache
def release(lane):
    with zipfile.ZipFile(runfile(f"{lane}_WHEEL")) as wheel:
        return read_sdist(runfile(f"{lane}_SDIST")), set(wheel.namelist())


def tools():
    return Tools(runfile("CMAKE").parents[3])


def stale(changes, lane="OLD"):
    stock, shipped = release(lane)
    patched = stock | {path: stock.get(path, b"") + text for path, text in changes.items()}
    touched = dict.fromkeys(changes, "my.patch")
    return choice.choose(touched, stock, patched, shipped, tools()).stale


@pytest.mark.parametrize("extension", ["_C", "_C_stable_libtorch", "_moe_C"])
@pytest.mark.parametrize("arch", ["sm90", "sm120"])
def test_files_get_the_targets_that_upstreams_binary_has(extension, arch):
    gpu = parse_arch(arch)
    with zipfile.ZipFile(runfile("OLD_WHEEL")) as wheel:
        found = fatbin.containers(wheel.read(f"vllm/{extension}.abi3.so"), extension)
    upstream = Counter(str(images[0]) for c in found if (images := c.serving(gpu)))
    units = derive(release("OLD")[0], ARCHITECTURES, tools()).extensions[extension]
    codes = (unit.gpu_code or ["compute_75"] for unit in units if unit.source.endswith(".cu"))
    derived = Counter(kept[0] for code in codes if (kept := fatbin.serving_targets(code, gpu)))
    qutlass = Counter({"sm_120f": 6 * ((extension, arch) == ("_C", "sm120"))})
    assert derived + qutlass == upstream


def test_the_ops_of_other_repositories_are_named_as_missing():
    lacks = {e.name: e.lacks for e in choice.extensions_of(*release("OLD"), tools()) if e.lacks}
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


def test_a_build_file_makes_all_stale_and_can_add_a_source():
    listed = b"\ntarget_sources(_moe_C PRIVATE csrc/moe/new.cu)\n"
    everything = ["_C", "_C_stable_libtorch", "_moe_C", "cumem_allocator", "spinloop"]
    assert stale({"CMakeLists.txt": listed, "csrc/moe/new.cu": b"// new\n"}) == everything


@pytest.mark.parametrize(
    ("lane", "path", "cause"),
    [
        ("OLD", "csrc/moe/new.cu", "no extension lists. Add it to CMakeLists.txt"),
        ("OLD", "csrc/rocm/attention.cu", "goes into none of the extensions"),
        ("OLD", "cmake/external_projects/flashmla.cmake", "into flashmla.*another repository"),
        ("NEW", "csrc/libtorch_stable/layernorm_kernels.cu", "_C_stable_libtorch.*CUTLASS v4.7.1"),
    ],
)
def test_what_cannot_reach_a_binary_is_refused(lane, path, cause):
    with pytest.raises(InputError, match=f"my.patch .*{cause}"):
        stale({path: b"\n"}, lane)


def test_an_unused_file_is_refused_beside_a_used_one_unless_it_is_another_devices():
    assert stale({MOE_KERNEL: b"\n", "csrc/rocm/attention.cu": b"\n"}) == ["_moe_C"]
    with pytest.raises(InputError, match=r"custom_all_reduce_test\.cu, which goes into none"):
        stale({MOE_KERNEL: b"\n", "csrc/custom_all_reduce_test.cu": b"\n"})


def test_a_release_without_its_cutlass_still_compiles_the_rest():
    sources = [f"csrc/{name}.cpp" for name in ("cumem_allocator", "fs_io", "spinloop")]
    assert stale(dict.fromkeys(sources, b"\n"), "NEW") == ["cumem_allocator", "fs_io_C", "spinloop"]


def test_broken_build_files_are_reported_in_cmakes_words():
    with pytest.raises(InputError, match=r"(?s)CMakeLists.txt.*no_such_command"):
        stale({"CMakeLists.txt": b"\nno_such_command()\n"})
