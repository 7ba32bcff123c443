"""Installs the engine under test. On a stock release, `needs_patch` tests must fail."""

import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.runfiles import install, runfile

_HOME = Path(tempfile.mkdtemp(dir=os.environ.get("TEST_TMPDIR")))
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "HOME": str(_HOME)}
sys.path.insert(0, str(install(runfile("ENGINE_WHEEL"), _HOME / "site")))


def pytest_collection_modifyitems(items):
    for item in items:
        if mark := item.get_closest_marker("needs_patch"):
            # Otherwise a failed import would pass for the missing patch.
            if "raises" not in mark.kwargs:
                raise pytest.UsageError(f"{item.nodeid}: write needs_patch(raises=...)")
            if os.environ["ENGINE_STATE"] == "stock":
                fails = pytest.mark.xfail(strict=True, reason="the stock release", **mark.kwargs)
                item.add_marker(fails)


@pytest.fixture
def vllm_config(monkeypatch):
    """What vLLM's layers need in order to be built on one CPU."""
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state

    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=1))
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.compilation_config.mode = 0
    with set_current_vllm_config(config):
        yield config


@pytest.fixture
def report_gpu(vllm_config, monkeypatch):
    """Has vLLM choose its CPU code, and returns a function that sets the capability it sees."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability, PlatformEnum

    platform = type(current_platform)
    monkeypatch.setattr(platform, "_enum", PlatformEnum.CPU)
    monkeypatch.setattr(platform, "device_type", "cpu")

    def report(major, minor):
        capability = DeviceCapability(major, minor)
        monkeypatch.setattr(platform, "get_device_capability", lambda *_, **__: capability)

    return report
