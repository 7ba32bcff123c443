"""Patches to a small extension's kernels, in effect however unchanged code launches them."""

import os

import pytest
from support import images, toy
from support.toy_extension import FILES, Upstream, patch

from enginekiln.fetch.toolchains import installed

HEADER, KERNELS, LAUNCHER = "csrc/launching.cuh", "csrc/kernels.cu", "csrc/launcher.cu"
SHARING = 'static Op op("header_in_kernels", [] { return through_header<1>(); });\n'
SOURCES = {
    HEADER: """#include "ops.h"
// More shared memory than a launch gets unless the kernel's attribute allows it.
inline int by_address(const void* kernel) {
  int *out, value = -1, bytes = 80 << 10;
  void* arguments[] = {&out};
  cudaMalloc(&out, sizeof value);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (cudaLaunchKernel(kernel, 1, 1, arguments, bytes)) return -2;
  cudaMemcpy(&value, out, sizeof value, cudaMemcpyDeviceToHost);
  return value;
}
inline int by_call(void (*kernel)(int*)) {
  int *out, value = -1;
  cudaMalloc(&out, sizeof value);
  kernel<<<1, 1>>>(out);
  cudaMemcpy(&value, out, sizeof value, cudaMemcpyDeviceToHost);
  return value;
}
template <int N> __global__ void product(int* out);
template <int N> __global__ void in_header(int* out) { *out = 10 * N; }
template <int N> __attribute__((noinline)) int through_header() { return by_call(in_header<N>); }
""",
    KERNELS: f"""#include "launching.cuh"
template <int N> __global__ void product(int* out) {{ *out = 2 * N; }}
template __global__ void product<3>(int*);
{SHARING}""",
    LAUNCHER: """#include "launching.cuh"
static Op first("address", [] { return by_address((void*)product<3>); });
static Op second("call", [] { return by_call(product<3>); });
static Op third("header", [] { return through_header<1>(); });
static Op fourth("header_address", [] { return by_address((void*)in_header<1>); });
""",
    "csrc/left/twin.cu": "static __global__ void left() {}\n",
    "csrc/right/twin.cu": "static __global__ void right() {}\n",
}
STOCK = {"address": 6, "call": 6, "header": 10, "header_address": 10}
PRODUCT = {"address": 15, "call": 15}
CASES = {
    "the kernel": ({KERNELS: ("2 * N", "5 * N")}, "joined", PRODUCT),
    "the header's kernel": (
        {HEADER: ("10 * N", "11 * N")},
        "joined",
        {"header": 11, "header_address": 11},
    ),
    "the launches": ({LAUNCHER: ("return by_call", "return 1 + by_call")}, "joined", {"call": 7}),
    # Upstream's one copy of `through_header` would need the old GPU code, with the old `product`.
    "the kernel, in a source that stops using the header": (
        {KERNELS: SOURCES[KERNELS].replace("2 * N", "5 * N").replace(SHARING, "")},
        "whole",
        PRODUCT,
    ),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    images.seed(folder := tmp_path_factory.mktemp("cache"), images.COMPILERS)
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("ENGINEKILN_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="module")
def upstream(cache, tmp_path_factory):
    made = Upstream(tmp_path_factory.mktemp("upstream"), files=FILES | SOURCES)
    made.runtime = installed("cuda") / "nvidia/cu13/lib/libcudart.so.13"
    return made


@pytest.mark.parametrize(("edits", "way", "changed"), CASES.values(), ids=CASES)
def test_the_patched_kernel_runs(project, cache, upstream, edits, way, changed):
    project.environment["ENGINEKILN_CACHE"] = str(cache)
    upstream.publish(project)
    project.write_series(mine=patch(edits, upstream.files))
    wheel = project.wheel("vllm==9.0", "--patches", "patches", arch=os.environ["GPU_ARCH"])
    assert toy.manifest(wheel)["rebuilt"][0]["way"] == way
    results = upstream.results(wheel)
    assert {name: results[name] for name in STOCK} == STOCK | changed
