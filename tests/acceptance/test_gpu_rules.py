"""Compares the rules for which GPU runs which code with the answers of the pinned CUDA tools."""

import subprocess

import pytest

from enginekiln.fetch.toolchains import installed
from enginekiln.gpu.arch import parse_arch
from enginekiln.gpu.nvidia.fatbin import chosen_target

GPUS = ("75", "80", "86", "87", "88", "89", "90", "100", "103", "110", "120", "121")
TARGETS = (*GPUS, "90a", "100a", "100f", "103a", "103f", "110a", "110f", "120a", "120f")
THOR_IN_CUDA_12 = ("101", "101a", "101f")


@pytest.mark.parametrize("target", TARGETS + THOR_IN_CUDA_12)
def test_code_runs_on_the_gpus_that_ptxas_and_nvlink_take_it_for(tmp_path, target):
    tools = installed("cuda") / "nvidia/cu13/bin"

    def takes(tool, gpu, *words):
        command = [tools / tool, f"-arch=sm_{gpu}", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
        return not (done.returncode or done.stderr)

    header = f".version 9.0\n.target sm_{target}\n.address_size 64\n"
    (tmp_path / "k.ptx").write_text(header + ".visible .entry k() { ret; }\n")
    has_cubin = takes("ptxas", target, "-c", "k.ptx", "-o", "k.cubin")
    assert has_cubin == (target in TARGETS)
    for gpu in GPUS:
        arch, named = parse_arch(gpu), gpu + "a" * target.endswith("a")
        assert bool(chosen_target([f"compute_{target}"], arch)) == takes("ptxas", named, "k.ptx")
        links = has_cubin and takes("nvlink", named, "k.cubin", "-o", "linked.cubin")
        assert bool(chosen_target([f"sm_{target}"], arch)) == links
