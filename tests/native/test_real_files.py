"""A few of upstream's files, compiled as the full build compiles them."""

import re
import subprocess
import sys
import zipfile

from support.runfiles import runfile

from enginekiln.build.audit import foreign_needs
from enginekiln.gpu import fatbin
from enginekiln.lanes.target import Target

KERNEL = re.compile(rb"_ZN4vllm3moe14moe_sum_kernel\w+")
WAITS = """
import spinloop
calls = []
def third():
    calls.append(1)
    return len(calls) == 3
print(spinloop.spinloop(bytearray(8), third, timeout=20), len(calls))
print(spinloop.spinloop(bytearray(8), lambda: False, timeout=0.01))
"""


def test_a_cuda_file_has_upstreams_kernels_for_one_architecture():
    ours = runfile("CUDA_OBJECT").read_bytes()
    with zipfile.ZipFile(runfile("OLD_WHEEL")) as wheel:
        upstream = wheel.read("vllm/_moe_C.abi3.so")
    assert len(set(KERNEL.findall(upstream))) >= 9
    assert set(KERNEL.findall(ours)) == set(KERNEL.findall(upstream))
    (container,) = fatbin.containers(ours, "the object")
    assert list(map(str, container.images)) == ["sm_120"]


def test_a_whole_extension_loads_and_works(tmp_path):
    with zipfile.ZipFile(runfile("SPINLOOP")) as packed:
        library = bytearray(packed.read("vllm/spinloop.abi3.so"))
    assert list(foreign_needs(library, Target(), set())) == []
    (tmp_path / "spinloop.abi3.so").write_bytes(library)
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}){WAITS}"]
    assert subprocess.check_output(command, text=True).split() == ["True", "3", "False"]
