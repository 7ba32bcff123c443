import os
import subprocess
import sys

import pytest
from support import fatbins, nvml
from support.runfiles import install
from support.toy import Project, members

BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.write_series()
    return install(project.build(), project.root / "site")


def import_on(site, gpus, variables):
    return subprocess.run(
        [sys.executable, "-c", nvml.program(gpus, "import vllm")],
        env={"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"} | variables,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("gpus", "variables", "code", "message"),
    [
        ([120], {}, 0, ""),
        ([], {}, 0, ""),
        ([90], {}, 1, "the Card 0 (sm90) needs the vllm wheel for sm90"),
        ([121], {}, 1, "needs the vllm wheel for sm121"),
        ([75], {}, 1, "needs the vllm wheel for sm75"),
        ([90], {"ENGINEKILN_SKIP_GPU_CHECK": "1"}, 0, ""),
        ([90], {"CUDA_VISIBLE_DEVICES": ""}, 0, ""),
        ([90], {"CUDA_VISIBLE_DEVICES": "0"}, 1, "for sm90"),
        ([86, 120], {}, 0, "RuntimeWarning"),
        ([86, 120], {"CUDA_VISIBLE_DEVICES": "0"}, 0, "RuntimeWarning"),
        ([86, 120], {"CUDA_VISIBLE_DEVICES": "0"} | BY_BUS, 1, "for sm86"),
        ([86, 120], {"CUDA_VISIBLE_DEVICES": "1"} | BY_BUS, 0, ""),
        ([86, 120], {"CUDA_VISIBLE_DEVICES": "GPU-1"}, 0, ""),
    ],
)
def test_import_on_other_gpus(site, gpus, variables, code, message):
    result = import_on(site, gpus, variables)
    assert result.returncode == code, result.stderr
    assert message in result.stderr if message else not result.stderr


def test_a_wheel_for_several_has_the_code_of_each_and_takes_each(project):
    project.write_series()
    wheel = project.build(arch="12.0, sm_89")
    assert "+sm89.sm120.stock-" in wheel.name
    wheels = (wheel, project.build(arch="sm89"), project.build(arch="sm120"))
    both, *own = (fatbins.targets_in(members(path)["vllm/_C.abi3.so"]) for path in wheels)
    assert sorted(both) == sorted([*own[0], *own[1]]) == ["compute_80", "sm_120", "sm_80", "sm_80"]
    site = install(wheel, project.root / "site")
    for gpus, complaint in (([89], ""), ([120, 89], ""), ([80], "for sm89 and sm120 only")):
        result = import_on(site, gpus, {})
        assert (bool(result.returncode), bool(result.stderr)) == (bool(complaint),) * 2
        assert complaint in result.stderr
