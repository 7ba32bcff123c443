"""A real release with native/patches/quick: one source joined, and one extension whole."""

import re
import subprocess
import sys
import zipfile

from support import toy
from support.compiled import registered
from support.runfiles import runfile

from enginekiln.gpu.nvidia import fatbin

NAME = "_C_stable_libtorch"
KERNEL = re.compile(rb"_ZN4vllm18act_and_mul_kernel\w+")
WAITS = """
import spinloop
calls = []
def third():
    calls.append(1)
    return len(calls) == 3
print(spinloop.spinloop(bytearray(8), third, timeout=20), len(calls))
print(spinloop.spinloop(bytearray(8), lambda: False, timeout=0.01))
"""


def test_only_the_patched_sources_are_compiled():
    rebuilt = toy.manifest(runfile("JOINED"))["rebuilt"]
    assert {item["extension"]: (item["way"], item["sources"]) for item in rebuilt} == {
        NAME: ("joined", ["csrc/libtorch_stable/activation_kernels.cu"]),
        "spinloop": ("whole", ["csrc/spinloop.cpp"]),
    }


def test_a_cuda_file_has_upstreams_kernels_for_one_architecture():
    ours, upstream = (
        zipfile.ZipFile(runfile(w)).read(f"vllm/{NAME}.abi3.so") for w in ("JOINED", "UPSTREAM")
    )
    assert len(set(KERNEL.findall(upstream))) >= 9
    assert set(KERNEL.findall(ours)) == set(KERNEL.findall(upstream))
    (container,) = fatbin.containers(ours, "our library")
    assert list(map(str, container.images)) == ["sm_120"]


def test_the_joined_extension_registers_all_of_upstreams_ops(tmp_path):
    ours, upstream = (registered(runfile(w), NAME, tmp_path / w) for w in ("JOINED", "UPSTREAM"))
    assert "_C::silu_and_mul" in upstream
    assert ours == upstream


def test_a_whole_extension_loads_and_works(tmp_path):
    zipfile.ZipFile(runfile("JOINED")).extract("vllm/spinloop.abi3.so", tmp_path)
    start = f"import sys; sys.path.insert(0, {str(tmp_path / 'vllm')!r})"
    printed = subprocess.check_output([sys.executable, "-c", start + WAITS], text=True)
    assert printed.split() == ["True", "3", "False"]
