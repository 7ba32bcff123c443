"""The runtime on a small model, on the CPU, where the layers fall back."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import yue2_model
from orbitquant.int8_head import Int8RowLinear, quantize_int8_rows
from support.yue2 import pipeline, randn, relative_error

import yue2_kernels as yk
from yue2_kernels.layerwise import heads
from yue2_kernels.layerwise.state import state_of

TOKENS = torch.tensor([[5, 151900, 7]])
SEMANTIC, ABC = [*range(151852, 184621)], [*range(151643), 151848]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


@functools.cache
def stock():
    return yue2_model.random_model("cpu", num_hidden_layers=2, **SIZES)


@pytest.fixture
def model():
    with torch.no_grad():
        yield copy.deepcopy(stock())


@pytest.mark.parametrize("profile", yk.PROFILES)
def test_a_profile_falls_back_to_the_same_logits(model, profile):
    yk.install(model, profile)
    yk.install(model, profile)
    assert torch.equal(model(TOKENS).logits, stock()(TOKENS).logits)
    assert model.state_dict().keys() == stock().state_dict().keys()
    assert hasattr(model.model.layers[0].self_attn, "project_qkv_cache") == (
        profile in ("fast", "memory")
    )


@pytest.mark.parametrize(
    ("profile", "fuse", "message"),
    [("quick", False, "must be one of"), ("exact", True, "fast or memory"), ("fast", True, "W4A4")],
)
def test_a_refused_install_changes_nothing(model, profile, fuse, message):
    with pytest.raises(ValueError, match=message):
        yk.install(model, profile, fuse_rms_quant=fuse)
    assert list(map(type, model.modules())) == list(map(type, stock().modules()))


def test_install_must_precede_head_conversion(model):
    yk.install_int8_heads(model)
    with pytest.raises(ValueError, match="before the heads"):
        yk.install(model, "fast")


def test_grouping_copies_no_weight_and_survives_a_move(model):
    yk.install(model, "fast")
    attention = model.model.layers[0].self_attn
    linears = (attention.q_proj, attention.k_proj, attention.v_proj)
    for dtype in (torch.bfloat16, torch.float64):
        model.to(dtype)
        x = torch.randn(1, 32, dtype=dtype)
        torch.testing.assert_close(attention.packed_qkv(x), torch.cat([p(x) for p in linears], -1))
        assert len({p.weight.untyped_storage().data_ptr() for p in linears}) == 1


def test_a_patched_model_is_freed_without_the_collector():
    model = copy.deepcopy(stock())
    yk.install(model, "fast")
    yk.apply_mode(None, model, "lowmem")
    parts = [weakref.ref(module) for module in model.modules()]
    gc.disable()
    del model
    alive = [part() for part in parts if part()]
    gc.enable()
    assert not alive


@pytest.mark.parametrize(
    ("semantic", "rows"), [(True, SEMANTIC), (False, ABC), (None, ABC + SEMANTIC)]
)
def test_int8_heads_fill_their_phase_and_leave_zeros(model, semantic, rows):
    x, expected = randn(2, 1, 32, device="cpu"), torch.zeros(2, 1, 184704).bfloat16()
    expected[..., rows] = Int8RowLinear.from_linear(stock().lm_head)(x)[..., rows]
    for _ in range(2):
        yk.install_int8_heads(model)
    model.to(torch.bfloat16).lm_head._semantic_phase = semantic
    assert torch.equal(model.lm_head(x), expected)
    assert model.lm_head.weight.shape == (1, 32)


def test_w4_heads_take_precedence(model):
    yk.install_int8_heads(model, drop_bf16=False)
    for _ in range(2):
        yk.install_w4_heads(model, {"runtime_mode": "dequant_bf16"})
    x, model.lm_head._semantic_phase = randn(2, 32, device="cpu"), True
    logits = model.lm_head(x)
    assert not logits[:, : SEMANTIC[0]].any()
    # Four bits of both operands cost about 14%, and eight about 1%.
    assert 0.05 < relative_error(logits[:, SEMANTIC], stock().lm_head(x)[:, SEMANTIC]) < 0.2


def test_the_bf16_abc_head_is_cropped_only_on_request(model):
    yk.install(model, "fast")
    x, model.lm_head._semantic_phase = randn(1, 32, device="cpu"), False
    full = stock().lm_head(x)
    assert torch.equal(model.lm_head(x), full)
    assert "abc_crop" in yk.apply_mode(None, model, "exact")
    assert torch.equal(model.lm_head(x)[:, ABC], full[:, ABC])
    assert not model.lm_head(x)[:, SEMANTIC].any()


def test_int8_embedding(model):
    values, scales = quantize_int8_rows(stock().model.embed_tokens.weight[TOKENS[0]])
    for _ in range(2):
        yk.install_int8_embed(model)
    assert torch.equal(model.model.embed_tokens(TOKENS)[0], (values * scales[:, None]).bfloat16())
    assert len(model.model.embed_tokens.weight) == 1


def test_only_what_takes_effect_is_reported_as_applied(model):
    pipe = pipeline("cpu", **SIZES)
    flags = yk.apply_mode(pipe, model, "lowmem")
    assert flags == ["int8_embed", "int8_heads", "vae_core=256"]
    assert sorted(flags.inactive) == [
        "abc_crop",
        "kv_handoff",
        "lazy_handoff",
        "lookahead",
        "resident",
        "w8a8",
    ]
    assert pipe.vae_core_frames == 256
    assert "dropped" in yk.apply_mode(pipe, model, "turbo").inactive["w4_heads"]
    assert yk.apply_mode(pipe, model, "off") == []
    assert pipe.vae_core_frames == 1024
    with pytest.raises(ValueError, match="mode must be one of"):
        yk.apply_mode(pipe, model, "warp")


@pytest.mark.parametrize("before", [True, False])
def test_the_users_tile_size_stays(model, before):
    pipe = pipeline("cpu", **SIZES)
    if not before:
        yk.apply_mode(pipe, model, "fast")
    pipe.vae_core_frames = 100
    assert "you chose" in yk.apply_mode(pipe, model, "exact").inactive["vae_core=256"]
    assert pipe.vae_core_frames == 100
    yk.apply_mode(pipe, model, "off")
    assert pipe.vae_core_frames == 100


def test_the_vae_is_compiled_only_when_warm(model, monkeypatch):
    compiled, pipe = [], pipeline("cpu", **SIZES)
    expected_audio = pipeline("cpu", **SIZES).decode(latents := torch.randn(3, 64))
    monkeypatch.setattr(torch, "compile", lambda function, mode: compiled.append(mode) or function)
    for warm, expected in ((False, []), (True, ["default"]), (True, ["default"])):
        assert ("vae_compile" in yk.apply_mode(pipe, model, "exact", warm)) == warm
        assert (pipe.decode(latents) == expected_audio).all()
        assert compiled == expected


def test_settings_belong_to_one_model_and_a_mode_resets_the_route(model):
    other = copy.deepcopy(stock())
    yk.install_fused_gemv(model, 2)
    yk.apply_mode(None, other, "fast")
    assert (state_of(model.lm_head).route, heads.head_format(model.lm_head)) == (2, None)
    yk.apply_mode(None, model, "off")
    assert state_of(model.lm_head).route == 0


def test_accelerate_refuses_before_it_loads_anything():
    pipe = pipeline("cpu", **SIZES)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        yk.accelerate(pipe)
    pipe.backend = "vllm"
    with pytest.raises(ValueError, match="backend='torch'"):
        yk.accelerate(pipe)
    assert pipe._model is None


def test_the_installers_say_what_they_set(model):
    assert yk.install_wq(model, oproj=1) == {"rms": False, "oproj": True, "down": False}
    assert yk.install_triton_quant(model) == 2
    assert yk.install_triton_quant(model, ["self_attn.o_proj", "mlp.down_proj"]) == 2
    assert yk.install_triton_quant(model, enabled=False) == 2
    with pytest.raises(ValueError, match=r"paths such as 'self_attn\.o_proj'"):
        yk.install_triton_quant(model, ["o_proj"])
