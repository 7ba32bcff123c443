"""The context K and V that a drafter caches, against dense float64 arithmetic."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import Qwen3Config
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import qwen3_dflash
from vllm.utils.torch_utils import set_default_torch_dtype

HIDDEN, HEAD, HEADS, KV_HEADS, LAYERS, TOKENS = 48, 8, 4, 2, 2, 5
Q_SIZE, KV_SIZE = HEADS * HEAD, KV_HEADS * HEAD
SCALE = 2**-6

# The stock release multiplies 16-bit activations by raw FP8 weights.
needs_patch = pytest.mark.needs_patch(raises=RuntimeError)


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


@pytest.fixture(autouse=True)
def _seeded_without_cuda_kernels(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(qwen3_dflash.ops, "rms_norm", lambda out, x, *_: out.copy_(rms(x.float())))
    # At position 0, RoPE changes nothing.
    monkeypatch.setattr(qwen3_dflash.ops, "rotary_embedding", lambda *_: None)
    # Loading uses this one to bring Q, K and V to one weight scale.
    monkeypatch.setattr(
        qwen3_dflash.ops, "scaled_fp8_quant", lambda x, s: ((x / s).to(torch.float8_e4m3fn), s)
    )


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
        pytest.param(torch.float8_e4m3fn, marks=needs_patch),
        pytest.param(torch.float8_e4m3fnuz, marks=needs_patch),
    ],
    ids=str,
)
@torch.no_grad()
def test_context_kv_matches_the_dense_layers(vllm_config, dtype, bias):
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


def quantization(method, static):
    """The quantization section of a checkpoint with one FP8 scale for each tensor."""
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    group = {
        "targets": ["re:.*_proj"],
        "weights": scheme | {"dynamic": False},
        "input_activations": scheme | {"dynamic": not static},
    }
    return {
        "fp8": {"activation_scheme": "static" if static else "dynamic"},
        "compressed-tensors": {"format": "float-quantized", "config_groups": {"all": group}},
        "modelopt": {"quant_algo": "FP8"},
    }[method] | {"quant_method": method}


class RecordingAttention(nn.Module):
    def __init__(self, *_, **__):
        super().__init__()
        self.kv_cache = []
        self.impl = SimpleNamespace(do_kv_cache_update=lambda _, k, v, to, __: to.extend([k, v]))


def drafter(vllm_config, monkeypatch, method, static, dtype):
    """The engine's model with the engine's quantization method, on torch's FP8 product."""
    quant_config = get_quantization_config(method).from_config(quantization(method, static))
    monkeypatch.setattr(qwen3_dflash, "get_draft_quant_config", lambda _: quant_config)
    monkeypatch.setattr(qwen3_dflash, "Attention", RecordingAttention)
    monkeypatch.setattr(qwen3_dflash, "Qwen3MLP", nn.Identity)
    config = Qwen3Config(
        vocab_size=64,
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        max_position_embeddings=8,
        dflash_config={"use_aux_hidden_state": False},
    )
    vllm_config.speculative_config = SimpleNamespace(
        draft_model_config=SimpleNamespace(hf_config=config, model="", revision=None)
    )
    vllm_config.model_config = SimpleNamespace(
        dtype=dtype,
        head_dtype=dtype,
        quantization=method,
        word_embeddings_untied_by_checkpoint=False,
        get_num_layers=lambda _: 0,
        get_total_num_hidden_layers=lambda: 0,
        get_vocab_size=lambda: config.vocab_size,
    )
    with set_default_torch_dtype(dtype):
        return qwen3_dflash.DFlashQwen3ForCausalLM(vllm_config=vllm_config)


def checkpoint(input_scale):
    """Its tensors, and each layer's true K and V weights."""
    tensors, dense = {}, []
    for layer in range(LAYERS):
        weight_scale = torch.tensor(0.0003 * (layer + 1))
        stored = (torch.randn(Q_SIZE + 2 * KV_SIZE, HIDDEN) * 64).to(torch.float8_e4m3fn)
        dense.append(stored[Q_SIZE:].double() * weight_scale)
        for name, rows in zip("qkv", stored.split([Q_SIZE, KV_SIZE, KV_SIZE]), strict=True):
            prefix = f"layers.{layer}.self_attn.{name}_proj"
            tensors |= {f"{prefix}.weight": rows, f"{prefix}.weight_scale": weight_scale}
            if input_scale:
                tensors[f"{prefix}.input_scale"] = torch.tensor(input_scale * (layer + 1))
    return tensors, dense


# Divided by these, 1.0 saturates FP8, rounds down, rounds up, and is subnormal.
STATIC_SCALES = [0.0007, 0.0149, 0.0363, 150.0]


@needs_patch
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("method", "input_scale"),
    [("fp8", None), ("compressed-tensors", None)]
    + [(m, scale) for m in ["fp8", "compressed-tensors", "modelopt"] for scale in STATIC_SCALES],
)
@torch.no_grad()
def test_an_fp8_checkpoint_gives_its_own_weights(
    vllm_config, monkeypatch, report_gpu, method, input_scale, dtype
):
    report_gpu(9, 0)
    model = drafter(vllm_config, monkeypatch, method, bool(input_scale), dtype)
    tensors, dense = checkpoint(input_scale)
    model.load_weights(tensors.items())
    process_weights_after_loading(model, vllm_config.model_config, torch.device("cpu"))
    states, positions = torch.randn(TOKENS, HIDDEN).to(dtype), torch.zeros(TOKENS).long()
    model.precompute_and_store_context_kv(states, positions, positions)

    # Two roundings of half a unit each, and a floor for float16's subnormal numbers.
    eps = torch.finfo(dtype).eps
    fused = model.model._fused_kv_weight.double()
    torch.testing.assert_close(fused, torch.cat(dense), rtol=eps, atol=1e-6)
    for layer, weight in zip(model.model.layers, dense, strict=True):
        key, value = layer.self_attn.attn.kv_cache
        k, v = (rms(states.double()) @ weight.t()).view(TOKENS, 2, KV_HEADS, HEAD).unbind(1)
        assert (key - rms(k)).norm() < eps * rms(k).norm()
        assert (value - v).norm() < eps * v.norm()
