"""The patched modules against the unpatched ones, and each route against the references."""

import copy
import functools

import pytest
import torch
import yue2_model
from support.yue2 import (
    ACT_EPS,
    INV_SQRT_BLOCK,
    RMS_EPS,
    operands,
    orbitquant_layer,
    randn,
    relative_error,
)
from yue2.modeling_yue2 import StaticKVCache

import yue2_kernels as yk
from yue2_kernels import reference
from yue2_kernels.formats import w4a4


@functools.cache
def _model(quantized):
    model = yue2_model.random_model("cuda", num_hidden_layers=1)
    layer = model.model.layers[0]
    for parent in (layer.self_attn, layer.mlp) if quantized else ():
        for name, child in list(parent.named_children()):
            if name.endswith("_proj"):
                setattr(
                    parent,
                    name,
                    w4a4.quantize(child.weight, {"runtime_mode": "dequant_bf16"}, name),
                )
    return model


def decode_one(model):
    cache = StaticKVCache(1, 2, 8, 20, 128, torch.bfloat16, "cuda")
    tokens = torch.arange(40, device="cuda").view(2, 20)
    model(tokens[:, :-1], past_key_values=cache)
    return model(tokens[:, -1:], past_key_values=cache).logits


@pytest.mark.parametrize(
    ("quantized", "fuse", "route"),
    [(False, False, 0), (True, False, 0), *((True, True, r) for r in range(4))],
)
def test_a_decode_step_stays_close_to_the_unpatched_model(quantized, fuse, route):
    model = copy.deepcopy(_model(quantized))
    yk.install(model, "fast", fuse_rms_quant=fuse)
    yk.install_fused_gemv(model, route)
    # In BF16 only the GEMMs' order differs. In W4A4 a rounding flips indices further on.
    assert relative_error(decode_one(model), decode_one(_model(quantized))) < (
        0.06 if quantized else 0.01
    )


def test_project_qkv_cache_stores_what_project_qkv_returns():
    model = copy.deepcopy(_model(True))
    yk.install(model, "memory")
    attention, positions = model.model.layers[0].self_attn, torch.tensor([3, 0], device="cuda")
    given, caches = (
        (randn(2, 1, 2048), *model.model.rotary_emb(positions[:, None])),
        randn(2, 2, 4, 8, 128),
    )
    q, k, v = attention.project_qkv(*given)
    assert torch.equal(attention.project_qkv_cache(*given, positions, *caches), q)
    assert torch.equal(caches[:, [0, 1], [3, 0]], torch.stack([k[:, 0], v[:, 0]]))


@pytest.mark.parametrize("route", range(4))
@pytest.mark.parametrize("wq", [False, True])
def test_every_route_gives_the_same_bits(route, wq):
    narrow, wide = (copy.deepcopy(orbitquant_layer(2048, width)) for width in (2048, 6144))
    model, norm = torch.nn.Module(), _model(False).model.norm
    model.model = torch.nn.Module()
    model.model.layers = torch.nn.ModuleList([torch.nn.ModuleDict({"o": narrow, "down": wide})])
    yk.install_fused_gemv(model, route, 256)
    yk.install_wq(model, wq, wq, wq)
    x, h, gu = randn(1, 1, 2048), randn(1, 1, 2048), randn(1, 1, 12288)
    rotation, weight = operands(narrow)
    normed = reference.gemv_w4a4(
        *yk.rms_kernel().rmsquant(x + h, norm.weight, *rotation, RMS_EPS, ACT_EPS), *weight
    )
    for project in (yk.rms_project, yk.rms_project_fused):
        assert torch.equal(project(x + h, norm, narrow)[0], normed)
    for project in (yk.rms_project2, yk.rms_project_add):
        assert all(map(torch.equal, project(x, h, norm, narrow), (normed[None], x + h)))
    plain = reference.wq_plain(x, *rotation, ACT_EPS, INV_SQRT_BLOCK, 256)
    assert torch.equal(yk.oproj_project(x, narrow, h), h + reference.gemv_w4a4(*plain, *weight))
    gated = yk.fused_kernel().wq_swiglu(gu, *operands(wide)[0], ACT_EPS, INV_SQRT_BLOCK)
    assert torch.equal(
        yk.down_project(gu, wide)[0], reference.gemv_w4a4(*gated, *operands(wide)[1])
    )
    if route in (0, 3):
        yk.install_epi_add(model, True)
        assert torch.equal(
            yk.oproj_project(x, narrow, h)[0], reference.gemv_w4a4(*plain, *weight, h.flatten())
        )
        yk.install_triton_quant(model, ["o"], True)
        # Triton's quantizer may round a few indices the other way.
        assert (
            relative_error(yk.oproj_project(x, narrow)[0], reference.gemv_w4a4(*plain, *weight))
            < 0.02
        )


def test_both_int8_head_paths_give_the_same_bits():
    model, x = copy.deepcopy(_model(False)), randn(2, 1, 2048)
    yk.install_int8_heads(model)
    through_torch = model.lm_head(x)
    yk.use_w8a8_head_kernel(True, model)
    assert torch.equal(model.lm_head(x), through_torch)
    # Seven bits of both operands.
    assert relative_error(through_torch[..., :1000], _model(False).lm_head(x)[..., :1000]) < 0.02


def test_compiled_nar_layers_stay_close():
    model, x = copy.deepcopy(_model(False)), randn(1, 9, 2048)
    layer, angles = (
        model.model.layers[0],
        model.model.rotary_emb(torch.arange(9, device="cuda")[None]),
    )

    def run():
        return *layer.nar_self_attn.project_qkv(
            layer.nar_input_layernorm(x), *angles
        ), layer.nar_mlp(x)

    expected = run()
    yk.install_nar_compile(model, True)
    # Compiled code skips the intermediate roundings.
    assert 0 < max(map(relative_error, run(), expected)) < 0.02
