"""The context K and V that a drafter caches, against dense float64 arithmetic."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.models import qwen3_dflash

HIDDEN, HEAD, HEADS, KV_HEADS, LAYERS, TOKENS = 48, 8, 4, 2, 2, 5
Q_SIZE, KV_SIZE = HEADS * HEAD, KV_HEADS * HEAD
SCALE = 2**-6


class ShuffledFp8:
    """A quantization method whose stored layout is transposed and shuffled, as on ROCm."""

    def __init__(self):
        self.order = None

    def process_weights_after_loading(self, layer):
        self.order = torch.randperm(HIDDEN)
        shuffled = layer.weight.view(torch.uint8).t()[self.order].view(layer.weight.dtype)
        layer.weight = nn.Parameter(shuffled, requires_grad=False)

    def apply(self, layer, x, bias=None):
        assert self.order is not None, "used before its weights were processed"
        out = x[:, self.order].float() @ layer.weight.float() * SCALE
        return (out if bias is None else out + bias).to(x.dtype)


def norm(width):
    return SimpleNamespace(weight=torch.ones(width, dtype=torch.bfloat16), variance_epsilon=1e-6)


def rms(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def attention(dtype, bias, cached):
    proj = QKVParallelLinear(HIDDEN, HEAD, HEADS, KV_HEADS, bias=bias, params_dtype=torch.bfloat16)
    stored = (torch.randn(proj.weight.shape) * 8).to(dtype)
    proj.weight = nn.Parameter(stored, requires_grad=False)
    if bias:
        proj.bias.data.normal_(std=4)
    dense = stored.double()
    if dtype == torch.bfloat16:
        proj.quant_method = SimpleNamespace(process_weights_after_loading=lambda _: None)
    else:
        proj.quant_method, dense = ShuffledFp8(), dense * SCALE
    store = SimpleNamespace(do_kv_cache_update=lambda _, k, v, *rest: cached.append((k, v)))
    return SimpleNamespace(
        qkv_proj=proj,
        dense=dense,
        q_size=Q_SIZE,
        kv_size=KV_SIZE,
        head_dim=HEAD,
        num_kv_heads=KV_HEADS,
        q_norm=norm(HEAD),
        k_norm=norm(HEAD),
        rotary_emb=SimpleNamespace(head_size=HEAD, cos_sin_cache=torch.ones(1), is_neox_style=True),
        attn=SimpleNamespace(kv_cache=None, impl=store),
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        pytest.param(torch.float8_e4m3fn, marks=pytest.mark.needs_patch),
        pytest.param(torch.float8_e4m3fnuz, marks=pytest.mark.needs_patch),
    ],
    ids=str,
)
@torch.no_grad()
def test_context_kv_matches_the_dense_layers(vllm_config, monkeypatch, dtype, bias):
    torch.manual_seed(0)
    # These two are CUDA kernels. At position 0, RoPE changes nothing.
    monkeypatch.setattr(qwen3_dflash.ops, "rms_norm", lambda out, x, *_: out.copy_(rms(x.float())))
    monkeypatch.setattr(qwen3_dflash.ops, "rotary_embedding", lambda *_: None)
    cached = []
    layers = [attention(dtype, bias, cached) for _ in range(LAYERS)]
    model = qwen3_dflash.DFlashQwen3Model.__new__(qwen3_dflash.DFlashQwen3Model)
    nn.Module.__init__(model)
    model.layers, model.hidden_norm = [SimpleNamespace(self_attn=a) for a in layers], norm(HIDDEN)

    # The loader's order: load_weights ends with this call, and quantization methods run later.
    model._build_fused_kv_buffers()
    for layer in layers:
        layer.qkv_proj.quant_method.process_weights_after_loading(layer.qkv_proj)
    states, positions = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.zeros(TOKENS).long()
    model.precompute_and_store_context_kv(states, positions, positions)

    fused = model._fused_kv_weight
    assert fused.dtype == torch.bfloat16
    assert torch.equal(fused.double(), torch.cat([layer.dense[Q_SIZE:] for layer in layers]))
    for layer, (key, value) in zip(layers, cached, strict=True):
        out = rms(states.double()) @ layer.dense.t() + (layer.qkv_proj.bias if bias else 0)
        k, v = out[:, Q_SIZE:].view(TOKENS, 2, KV_HEADS, HEAD).unbind(1)
        # BF16 keeps 8 bits, and the input, the product and the norm each round once.
        assert (key - rms(k)).norm() < 0.01 * rms(k).norm()
        assert (value - v).norm() < 0.01 * v.norm()
    model.precompute_and_store_context_kv(states, positions, positions)
    assert model._fused_kv_weight is fused
