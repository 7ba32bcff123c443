import os

import pytest
from support.installed import Installed

from enginekiln.gpu.nvidia import devices


def pytest_configure():
    found = {gpu.arch: gpu.uuid for gpu in devices.candidate_gpus()}
    # Bazel names the GPU. Plain pytest takes the first.
    if os.environ.setdefault("GPU_ARCH", next(iter(found), "")) not in found:
        raise pytest.UsageError(os.environ.get("WITHOUT_GPU", "These tests need a GPU."))
    if len(found) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = found[os.environ["GPU_ARCH"]]


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("serving"))
