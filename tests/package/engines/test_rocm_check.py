"""The check at import of a ROCm wheel, on the kernel driver's files."""

import os
import subprocess

import pytest
from support import rocm, toy
from support.runfiles import install

BOTH = ["gfx1036", "gfx1201"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project = toy.Project(tmp_path_factory.mktemp("project"))
    wheel = project.wheel(rocm.publish(project.index)[0], arch="gfx1201")
    return install(wheel, project.root / "site")


@pytest.mark.parametrize(
    ("gpus", "variables", "code", "message"),
    [
        (["gfx1201"], {}, 0, ""),
        ([], {}, 0, ""),
        (["gfx90a"], {}, 1, "for gfx1201 only, and this machine has a gfx90a"),
        (["gfx90a"], {"ENGINEKILN_SKIP_GPU_CHECK": "1"}, 0, ""),
        (["gfx90a"], {"HIP_VISIBLE_DEVICES": ""}, 0, ""),
        (["gfx1151"], {"HSA_OVERRIDE_GFX_VERSION": "12.0.1"}, 0, ""),
        (["gfx1201"], {"HSA_OVERRIDE_GFX_VERSION_1": "11.0.0"}, 1, "has a gfx1100"),
        (BOTH, {}, 0, "RuntimeWarning"),
        (BOTH, {"CUDA_VISIBLE_DEVICES": "0"}, 1, "has a gfx1036"),
        (BOTH, {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, 0, ""),
        (BOTH, {"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "0"}, 0, ""),
        (BOTH, {"ROCR_VISIBLE_DEVICES": "gpu-AB01"}, 1, "has a gfx1036"),
    ],
)
def test_import_on_other_gpus(site, tmp_path, gpus, variables, code, message):
    result = subprocess.run(
        rocm.on_machine(tmp_path, gpus, "import vllm", nvidia=[90]),
        env={"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"} | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == code, result.stderr
    assert message in result.stderr if message else not result.stderr
