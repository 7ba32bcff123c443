"""The PyTorch references against the pinned OrbitQuant, and against float64."""

import pytest
import torch
from orbitquant.functional import quantize_activations
from orbitquant.int8_head import Int8RowLinear, quantize_int8_rows
from support.yue2 import (
    ACT_EPS,
    INV_SQRT_BLOCK,
    RMS_EPS,
    awkward_rows,
    operands,
    orbitquant_layer,
    randn,
    relative_error,
)
from yue2.modeling_yue2 import Attention, RotaryEmbedding, YuE2Config

from yue2_kernels import reference

PLAIN = (ACT_EPS, INV_SQRT_BLOCK)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def library_indices(layer, x):
    unit = x.float() / (x.float().norm(dim=-1, keepdim=True) + ACT_EPS)
    return layer.activation_codebook.quantize_indices(layer.rotation.apply_to_activations(unit))


def assert_indices(packed, expected):
    """The order of the norm's sum may, rarely, move an index by one."""
    moved = (reference.unpack(packed) - expected).abs()
    assert moved.max() <= 1
    assert moved.sum() <= 2


@pytest.mark.parametrize("threads", [0, 256, 512])
@pytest.mark.parametrize("width", [2048, 6144])
def test_plain_quantizer(width, threads):
    layer, x = orbitquant_layer(64, width, "cpu"), awkward_rows(8, width, "cpu")
    packed, norms = reference.wq_plain(x, *operands(layer)[0], *PLAIN, threads)
    assert_indices(packed, library_indices(layer, x))
    assert (packed[1] == 0x77).all()
    expected = quantize_activations(
        x.float(), rotation=layer.rotation, codebook=layer.activation_codebook, eps=ACT_EPS
    )
    found = layer.activation_codebook.centroids[reference.unpack(packed)] * norms[:, None]
    assert relative_error(found, expected) < 1e-3


def test_folded_quantizers():
    narrow, wide = (orbitquant_layer(64, width, "cpu") for width in (2048, 6144))
    x, h, gu = (awkward_rows(4, width, "cpu") for width in (2048, 2048, 12288))
    gamma = randn(2048, device="cpu")
    packed, norms, total = reference.rmsquant_add(
        x, h, gamma, *operands(narrow)[0], RMS_EPS, ACT_EPS
    )
    assert torch.equal(total, x + h)
    assert_indices(packed, library_indices(narrow, total.float() * gamma))
    normed = torch.nn.functional.rms_norm(total.double(), [2048], gamma.double(), RMS_EPS)
    torch.testing.assert_close(norms, normed.norm(dim=-1).float(), rtol=1e-6, atol=0)
    gated = torch.nn.functional.silu(gu[:, :6144]) * gu[:, 6144:]
    assert_indices(
        reference.wq_swiglu(gu, *operands(wide)[0], *PLAIN)[0], library_indices(wide, gated)
    )


@pytest.mark.parametrize("width", [2048, 6144])
def test_product(width):
    layer, (x, h) = orbitquant_layer(64, width, "cpu"), randn(2, 8, width, device="cpu")
    rotation, weight = operands(layer)
    out, total = reference.fused_gemv2(x, None, *rotation, 0.0, *PLAIN, *weight, h=h)
    # INT8 surrogates stand for the library's centroids to about 0.5%.
    assert relative_error(out, layer(total)) < 0.01
    bias = randn(64, device="cpu")
    biased = reference.gemv_w4a4(*reference.wq_plain(total, *rotation, *PLAIN), *weight, bias)
    assert relative_error(biased, out.double() + bias) < 2**-8


def test_int8():
    x, weight = awkward_rows(8, 2048, "cpu"), quantize_int8_rows(randn(40, 2048, device="cpu"))
    quantized = reference.quantize_rows_int8(x)
    assert all(map(torch.equal, quantized, quantize_int8_rows(x)))
    assert torch.equal(reference.gemv_w8a8(*quantized, *weight), Int8RowLinear(*weight)(x))


@torch.no_grad()
def test_qkv_decode_is_the_models_arithmetic():
    attention = Attention(YuE2Config(hidden_size=64)).bfloat16()
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.normal_(1, 0.1)
    x, positions = randn(2, 1, 64, device="cpu"), torch.tensor([4, 1])
    angles, caches = (
        RotaryEmbedding(128)(positions[:, None]),
        torch.zeros(2, 2, 5, 8, 128).bfloat16(),
    )
    qkv = torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], -1)
    gammas = attention.q_norm.weight, attention.k_norm.weight
    q, k, v = attention.project_qkv(x, *angles)
    assert torch.equal(
        reference.qkv_decode(qkv, *gammas, *angles, positions, *caches, 16, RMS_EPS), q
    )
    assert torch.equal(caches[:, [0, 1], [4, 1]], torch.stack([k[:, 0], v[:, 0]]))
