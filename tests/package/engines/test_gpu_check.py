import os
import subprocess
import sys

import pytest
from support import nvml
from support.runfiles import install
from support.toy import Project

BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.write_series()
    return install(project.build(), project.root / "site")


@pytest.mark.parametrize(
    ("gpus", "variables", "code", "message"),
    [
        ([120], {}, 0, ""),
        ([], {}, 0, ""),
        ([90], {}, 1, "the Card 0 (sm90) needs the vllm wheel for sm90"),
        ([121], {}, 1, "needs the vllm wheel for sm121"),
        ([75], {}, 1, "needs upstream's vllm wheel"),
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
    result = subprocess.run(
        [sys.executable, "-c", nvml.program(gpus, "import vllm")],
        env={"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"} | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == code, result.stderr
    assert message in result.stderr if message else not result.stderr
