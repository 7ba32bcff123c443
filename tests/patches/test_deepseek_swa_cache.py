from types import SimpleNamespace

import pytest
import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla import sparse_swa

FLASHMLA_PAGE = (37440, 576, "deepseek_v4")
PLAIN_PAGE = (64 * 512, None, None)


@pytest.mark.parametrize(
    ("capability", "page"),
    [
        (None, FLASHMLA_PAGE),
        ((8, 9), FLASHMLA_PAGE),
        ((9, 0), FLASHMLA_PAGE),
        pytest.param((10, 0), PLAIN_PAGE, marks=pytest.mark.needs_patch),
        pytest.param((12, 0), PLAIN_PAGE, marks=pytest.mark.needs_patch),
    ],
)
def test_page_layout(vllm_config, monkeypatch, capability, page):
    reported = capability and DeviceCapability(*capability)
    platform = type(sparse_swa.current_platform)
    monkeypatch.setattr(platform, "get_device_capability", lambda *_, **__: reported)
    cache = sparse_swa.DeepseekV4SWACache(
        512, 128, torch.uint8, "swa", SimpleNamespace(cache_dtype="fp8_ds_mla")
    )
    spec = cache.get_kv_cache_spec(vllm_config)
    assert (spec.page_size_bytes, spec.alignment, spec.model_version) == page
