"""DeepSeek V4's caches, from its attention layers through the planner to the runner's tensors."""

from types import SimpleNamespace

import pytest
import torch
from transformers import PretrainedConfig
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4Attention
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs
from vllm.v1.worker import workspace
from vllm.v1.worker.gpu_model_runner import GPUModelRunner
from vllm.v1.worker.utils import prepare_kernel_block_sizes

VARIABLE = "VLLM_DEEPSEEK_V4_PLAIN_FP8_KV"
RATIOS = [0, 4, 128, 4, 128]
BLOCK, SWA_BLOCK, HEAD, MEMORY = 256, 64, 512, 2**26
# 448 FP8 values, 64 in BF16 and 8 bytes of scales; 128 FP8 values and an FP32 scale.
FLASHMLA_TOKEN, INDEXER_TOKEN = 448 + 64 * 2 + 8, 128 + 4

needs_patch = pytest.mark.needs_patch(raises=(AssertionError, pytest.fail.Exception))


def aligned(size):
    return -(-size // 576) * 576


def checkpoint():
    config = PretrainedConfig(
        hidden_size=64,
        num_hidden_layers=len(RATIOS),
        compress_ratios=RATIOS,
        num_attention_heads=2,
        head_dim=HEAD,
        qk_rope_head_dim=64,
        q_lora_rank=16,
        o_lora_rank=16,
        o_groups=1,
        sliding_window=128,
        index_topk=512,
        index_n_heads=2,
        index_head_dim=128,
        rms_norm_eps=1e-6,
        max_position_embeddings=BLOCK,
        quantization_config={"scale_fmt": "ue8m0"},
    )
    config.rope_theta = config.compress_rope_theta = 10000
    config.rope_parameters = {"rope_type": "default"}
    return config


@pytest.fixture
def build(vllm_config, monkeypatch, report_gpu):
    def layers(value, capability=(12, 0), cache_dtype="fp8", mtp_layers=0):
        if value is not None:
            monkeypatch.setenv(VARIABLE, value)
        report_gpu(*capability)
        vllm_config.model_config = SimpleNamespace(
            hf_config=checkpoint(),
            dtype=torch.bfloat16,
            max_model_len=BLOCK,
            original_max_model_len=BLOCK,
        )
        vllm_config.cache_config.cache_dtype = cache_dtype
        vllm_config.cache_config.block_size = BLOCK
        vllm_config.scheduler_config.disable_hybrid_kv_cache_manager = False
        count = len(RATIOS) + mtp_layers
        return [DeepseekV4Attention(vllm_config, f"layers.{i}.attn") for i in range(count)]

    return layers


def allocate(vllm_config):
    """The engine's steps from layers to bound tensors, less the choice of a CUDA graph mode."""
    runner = GPUModelRunner.__new__(GPUModelRunner)
    vars(runner).update(
        vars(vllm_config),
        vllm_config=vllm_config,
        device="cpu",
        attn_groups=[],
        kv_caches=[],
        shared_kv_cache_layers={},
        runner_only_attn_layers=set(),
        kv_sharing_fast_prefill_eligible_layers=set(),
        _check_and_update_cudagraph_mode=lambda *_, **__: None,
    )
    [plan] = get_kv_cache_configs(vllm_config, [runner.get_kv_cache_spec()], [MEMORY])
    runner.kv_cache_config = plan
    runner.initialize_attn_backend(plan)
    runner.initialize_kv_cache_tensors(plan, prepare_kernel_block_sizes(plan, runner.attn_groups))
    return plan


def check_pages(layers, plan, token, padded):
    def check(cache, slots, width, page):
        assert cache.kv_cache.shape == (plan.num_blocks, slots, width)
        assert cache.kv_cache.stride() == (page, width, 1)

    indexer_page = aligned(BLOCK // 4 * INDEXER_TOKEN)
    for layer, ratio in zip(layers, RATIOS, strict=True):
        check(layer.mla_attn.swa_cache_layer, SWA_BLOCK, token, padded(SWA_BLOCK * token))
        if ratio:
            check(layer.mla_attn.mla_attn, BLOCK // ratio, token, padded(BLOCK // ratio * token))
        if ratio == 4:
            check(layer.indexer.k_cache, BLOCK // 4, INDEXER_TOKEN, indexer_page)
    # Every other cache shares the compressed caches' tensors, and so costs a block nothing.
    block = sum(padded(BLOCK // ratio * token) for ratio in RATIOS if ratio)
    assert plan.num_blocks == MEMORY // (block + RATIOS.count(4) * indexer_page)


@needs_patch
@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (12, 0)], ids=str)
def test_plain_pages_reach_the_layers(vllm_config, build, capability):
    layers = build("1", capability)
    check_pages(layers, allocate(vllm_config), HEAD, padded=lambda size: size)


@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (12, 0)], ids=str)
@pytest.mark.parametrize("value", [None, "", "0"])
def test_flashmla_keeps_its_pages_unless_asked(vllm_config, build, value, capability):
    layers = build(value, capability)
    check_pages(layers, allocate(vllm_config), FLASHMLA_TOKEN, padded=aligned)


@pytest.mark.parametrize(
    ("value", "token"), [(None, FLASHMLA_TOKEN), pytest.param("1", HEAD, marks=needs_patch)]
)
def test_the_format_holds_without_the_hybrid_cache_manager(vllm_config, build, value, token):
    layers = build(value, (10, 0))
    vllm_config.scheduler_config.disable_hybrid_kv_cache_manager = True
    plan = allocate(vllm_config)
    page = BLOCK * token if value else aligned(BLOCK * token)
    for layer in layers:
        cache = layer.mla_attn.swa_cache_layer.kv_cache
        assert (cache.shape, cache.stride(0)) == ((plan.num_blocks, BLOCK, token), page)


@pytest.mark.parametrize("value", [None, "1"])
def test_the_planner_still_finds_the_mtp_layer(vllm_config, build, value):
    *_, mtp = build(value, mtp_layers=1)
    vllm_config.speculative_config = SimpleNamespace(use_eagle=lambda: True)
    [group] = [group for group in allocate(vllm_config).kv_cache_groups if group.is_eagle_group]
    assert mtp.mla_attn.swa_cache_layer.prefix in group.layer_names


@needs_patch
def test_asking_for_both_formats_stops_start_up(build):
    with pytest.raises(ValueError, match=f"{VARIABLE} conflicts"):
        build("1", cache_dtype="fp8_ds_mla")


def insert(wrapper, q):
    wrapper._fused_qnorm_rope_kv_insert(q, None, None, None)


def compress(wrapper, _):
    wrapper.compressor(torch.zeros(1, 4 * HEAD), None, None)


def compress_for_indexer(wrapper, _):
    wrapper.indexer.compressor(torch.zeros(1, 4 * 128), None, None)


def attend(wrapper, q):
    wrapper.mla_attn(q, None, None, output=torch.empty_like(q))


@pytest.fixture
def profile_run(vllm_config, build, monkeypatch):
    """Runs a step of a ratio-4 layer without metadata, as start-up does; returns its complaint."""
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))

    def run(value, step):
        wrapper = build(value)[RATIOS.index(4)].mla_attn
        with set_forward_context(None, vllm_config):
            try:
                step(wrapper, torch.zeros(1, 2, HEAD))
            except RuntimeError as error:
                return str(error)
        return ""

    return run


@needs_patch
@pytest.mark.parametrize("step", [insert, compress, attend])
def test_the_engines_own_kernels_refuse_plain_pages(profile_run, step):
    assert f"needs FlashMLA's pages, but {VARIABLE}" in profile_run("1", step)


@pytest.mark.parametrize(
    ("value", "step"),
    [(None, insert), (None, compress), (None, attend), ("1", compress_for_indexer)],
)
def test_they_accept_the_pages_that_they_were_written_for(profile_run, value, step):
    assert profile_run(value, step) == ""
