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
    needing = [item for item in items if item.get_closest_marker("needs_patch")]
    if os.environ["ENGINE_STATE"] == "stock":
        for item in needing:
            item.add_marker(pytest.mark.xfail(strict=True, reason="the stock release"))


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
