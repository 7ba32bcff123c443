"""Whole songs, through public YuE2's pipeline."""

import copy
import functools
import gc
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.yue2 import pipeline, relative_error
from yue2_model import song

import yue2_kernels as yk
from yue2_kernels.pipeline import memory, synthesis, upstream

SONG = song(20, 300)
FOUR = [
    song(20, 300, seed=1),
    song(45, 37, seed=2, cfg_scale=1.5, lyrics="other words"),
    song(5, 120, seed=3, cot="off"),
    song(5, 1, seed=4, abc="X:1\nK:C\nCDEF|"),
]


@functools.lru_cache(1)
def accelerated(mode):
    pipe = pipeline()
    yk.accelerate(pipe, mode)
    return pipe


def same(first, second):
    tokens = [(result.semantic.plan.abc_ids, result.semantic.tokens) for result in (first, second)]
    return tokens[0] == tokens[1] and np.array_equal(first.audio, second.audio)


@pytest.mark.parametrize("mode", yk.MODES)
def test_a_song_repeats_is_close_to_stocks_and_says_what_made_it(mode):
    pipe, stock = accelerated(mode), pipeline()
    result = pipe(**SONG)
    assert same(result, pipe(**SONG))
    assert not same(result, pipe(**SONG, seed=5))
    assert relative_error(result.latents, stock.synthesize(result.semantic)) < (
        0.02 if mode == "w4a8_fp8" else 0.01
    )
    assert relative_error(result.audio, stock.decode(result.latents)) < 0.003
    assert result.config["quantization"] == {"bf16": "none", "int8": "int8", "w4a8": "w4a8"}.get(
        mode.split("_")[0], "w4a4"
    )
    assert result.config["yue2_kernels"]["mode"] == mode
    assert yk.apply_mode(pipe, pipe._model, mode).inactive.keys() <= {"abc_crop"}


@pytest.mark.parametrize("mode", ["fast", "bf16", "w4a8", "int8_small"])
@pytest.mark.parametrize("ends", [False, True])
def test_the_handed_cache_is_what_a_prefill_gives(mode, ends, monkeypatch):
    pipe = pipeline()
    if ends:
        model = pipe._load_model()
        model.model.embed_tokens.weight[:, 0] = 30
        model.lm_head.weight[yk.MUSIC_END, 0] = 100
    yk.accelerate(pipe, mode)
    seen, flow = [], synthesis.VelocityField

    def spy(model, chunk, conditioning, *flags):
        held = torch.empty(2, 2, len(chunk.ar_tokens), 8, 128, device="cuda").bfloat16()
        for layer in range(2):
            conditioning.cache.read(layer, conditioning.row, *held[layer])
        seen.append(held)
        return flow(model, chunk, conditioning, *flags)

    monkeypatch.setattr(synthesis, "VelocityField", spy)
    plan = pipe.plan("pop", "words", cot="off")
    semantic = pipe.generate_semantic(plan, sampling={"min_tokens": 19, "max_tokens": 40})
    assert len(semantic.tokens) == (19 if ends else 40)
    with monkeypatch.context() as without_prefill:
        without_prefill.delattr(synthesis, "prefill")
        pipe.synthesize(semantic)
    pipe.synthesize(semantic)
    for position in range(-3, 0):
        error = relative_error(*(held[:, :, position] for held in seen))
        assert error < (0.1 if mode == "fast" else 0.025)


@pytest.mark.parametrize(
    "extra",
    [{"nar_graph"}, {"lazy_handoff"}, {"staged"}],
    ids=lambda flags: "+".join(sorted(flags)),
)
def test_a_flag_that_only_moves_work_changes_no_bit(extra, monkeypatch):
    plain = yk.MODES["bf16"] - {"nar_graph"}
    monkeypatch.setitem(yk.MODES, "plain", plain)
    monkeypatch.setitem(yk.MODES, "extra", plain | extra)
    pipe = pipeline()
    yk.accelerate(pipe, "plain")
    expected = pipe(**SONG)
    assert extra <= set(yk.accelerate(pipe, "extra"))
    assert same(pipe(**SONG), expected)


@pytest.mark.parametrize(
    "extra",
    [set(), {"lazy_handoff"}, {"fp8_attention"}, {"fp8_attention", "lazy_handoff"}],
    ids=lambda flags: "+".join(sorted(flags)),
)
def test_our_nar_stage_is_yue2s_on_the_same_weights_also_in_chunks(extra, monkeypatch):
    monkeypatch.setitem(yk.MODES, "ours", yk.MODES["int8"] | extra)
    pipe = pipeline()
    for layer in pipe._load_model().model.layers:
        # So that the velocity depends on what attention finds in the conditioning.
        layer.nar_self_attn.q_norm.weight *= 3
        layer.nar_self_attn.o_proj.weight *= 8
    yk.accelerate(pipe, "ours")
    semantic = pipe(**SONG).semantic
    pipe.generation_config = SimpleNamespace(ode_steps=2, context=800)
    expected = type(pipeline()).synthesize(pipe, semantic)
    other = copy.deepcopy(semantic)
    other.tokens.reverse()
    found = pipe.synthesize(semantic)
    assert relative_error(found, expected) < 0.1 * relative_error(pipe.synthesize(other), expected)


@pytest.mark.parametrize("mode", ["int8_small", "w4a8"])
def test_a_song_in_a_batch_is_the_song_alone(mode):
    pipe, heard = accelerated(mode), []
    listening = [FOUR[0], FOUR[1] | {"on_token": lambda _, token: heard.append(token)}, *FOUR[2:]]
    results = yk.generate_songs(pipe, listening)
    assert [len(result.semantic.tokens) for result in results] == [300, 37, 120, 1]
    assert len(heard) == 45 + 37
    for request, result in zip(FOUR, results, strict=True):
        assert same(result, pipe(**request))


@pytest.mark.parametrize("mode", ["fast", "w4a8"])
def test_each_song_of_a_batch_has_its_own_end_and_the_batch_repeats(mode):
    pipe = pipeline()
    model = pipe._load_model()
    model.model.embed_tokens.weight[:, 0] = 1000
    model.lm_head.weight[yk.MUSIC_END, 0] = 100
    yk.accelerate(pipe, mode)
    requests = [
        SONG | {"cfg_scale": 2, "semantic_sampling": {"min_tokens": least, "max_tokens": 90}}
        for least in (3, 50, 11, 90)
    ]
    results = yk.generate_songs(pipe, requests)
    ends = [(len(result.semantic.tokens), result.semantic.truncated) for result in results]
    assert ends == [(3, False), (50, False), (11, False), (90, True)]
    assert all(map(same, results, yk.generate_songs(pipe, requests)))


@pytest.mark.parametrize("mode", ["fast", "w4a8", "w4a8_small"])
def test_a_failed_call_leaves_the_pipeline_usable(mode):
    pipe, asked = accelerated(mode), []
    expected = pipe(**SONG, cancelled=lambda: asked.append(1))
    held = torch.cuda.memory_allocated()
    # In each token stage, in the NAR stage, and before the VAE.
    for calls in (5, 100, len(asked) - 3, len(asked) - 1):
        with pytest.raises(InterruptedError):
            pipe(**SONG, cancelled=iter([False] * calls + [True]).__next__)
    with pytest.raises(ZeroDivisionError):
        yk.generate_songs(pipe, [SONG, SONG | {"on_token": lambda *_: 1 / 0}])
    with pytest.raises(ValueError, match="cot must be"):
        yk.generate_songs(pipe, [SONG | {"on_token": pytest.fail}, SONG | {"cot": "all"}])
    with pytest.raises(ValueError, match="1 to 4 songs"):
        yk.generate_songs(pipe, [SONG] * 5)
    with pytest.raises(ValueError, match=r"not finite|non-finite"):
        pipe.decode(np.full((3, 64), np.nan))
    with pytest.raises(ValueError, match=r"pipe\.close"):
        yk.accelerate(pipe, "w4a8" if mode == "fast" else "fast")
    assert same(pipe(**SONG), expected)
    gc.collect()
    assert torch.cuda.memory_allocated() == held


@pytest.mark.parametrize("mode", ["int8", "int8_small", "w4a8", "w4a8_fp8", "w4a8_small"])
def test_a_saved_model_makes_the_same_song_also_after_close(mode, tmp_path):
    expected, saved = accelerated(mode)(**SONG), tmp_path / "model.safetensors"
    yk.save_quantized(accelerated(mode), saved)
    pipe = pipeline()
    assert yk.accelerate(pipe, saved=saved).mode == mode
    assert same(pipe(**SONG), expected)
    pipe.close()
    assert same(pipe(**SONG), expected)
    assert "mot_load_seconds" not in pipe.load_timing


@pytest.mark.parametrize(("mode", "offload"), [("w4a8_small", False), ("fast", True)])
def test_only_the_running_stage_is_on_the_gpu(mode, offload):
    pipe, seen = pipeline(), []
    pipe.offload_ar = offload
    assert "resident" not in yk.accelerate(pipe, mode)
    layer = pipe._model.model.layers[0]

    def look():
        parts = layer.input_layernorm, layer.nar_input_layernorm
        seen.append(tuple(part.weight.is_cuda for part in parts))

    for _ in range(2):
        seen.clear()
        pipe(**SONG, cancelled=look)
        look()
        assert list(dict.fromkeys(seen)) == [(True, False), (False, True), (False, False)]


def test_the_default_quantizes_nothing_and_its_small_form_makes_the_same_song():
    pipe, stock = pipeline(), pipeline()
    assert yk.accelerate(pipe).mode == "bf16"
    for path, module in stock._load_model().named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            ours = pipe._model.get_submodule(path)
            weight = ours.dequantized() if hasattr(ours, "dequantized") else ours.weight
            assert torch.equal(weight, module.weight)
    result = pipe(**SONG)
    assert relative_error(result.audio, stock.decode(result.latents)) < 1e-5
    assert same(result, accelerated("bf16_small")(**SONG))


def test_a_default_that_must_quantize_says_so(monkeypatch, caplog):
    pipe = pipeline()
    longest = memory.Demand(1, 5096, 9000, 9000)
    room = memory.needed(upstream.model_config(pipe), yk.MODES["int8_small"], 256, longest)
    monkeypatch.setattr(memory, "available", lambda _: room)
    assert yk.accelerate(pipe).mode == "int8_small"
    assert "took the quantized mode 'int8_small'" in caplog.text


def test_calibration_brings_4_bit_layers_closer_on_a_song_that_it_never_saw():
    pipe = pipeline()
    for layer in pipe._load_model().model.layers:
        # As in a trained model, some inputs matter far more than others.
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.weight *= torch.randn_like(norm.weight).exp() / 2
    plain = copy.deepcopy(pipe._model)
    yk.accelerate(pipe, "w4a8")
    tokens = torch.tensor([pipe(**SONG).semantic.tokens]).cuda() + yk.CODEC_OFFSET

    def hidden(model):
        return model.model(tokens, torch.arange(300).cuda()[None])[0]

    expected = hidden(plain)
    yk.quantize_model(plain, w4a8=True)
    errors = [relative_error(hidden(model), expected) for model in (pipe._load_model(), plain)]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("mode", ["bf16", "w4a8", "fast"])
def test_a_lora_is_refused_until_it_is_merged_and_then_gives_its_own_song(mode):
    pipe, adapted = pipeline(), pipeline()
    update = 0.02 * torch.randn(2048, 8, device="cuda") @ torch.randn(8, 6144, device="cuda")
    linear = pipe._load_model().model.layers[1].mlp.down_proj
    for target in (adapted._load_model().model.layers[1].mlp.down_proj, linear):
        hook = target.register_forward_hook(lambda _, x, y: y + x[0] @ update.T.bfloat16())
    with pytest.raises(ValueError, match=r"down_proj has a forward hook.*merge_and_unload"):
        yk.accelerate(pipe, mode)
    hook.remove()
    linear.weight += update
    yk.accelerate(pipe, mode)
    prefix = list(range(100, 140))
    found = yk.GraphDecoder(pipe._model, [prefix], 1).prefill()[0, :1000]
    with_lora, without = (
        other._load_model()(torch.tensor([prefix]).cuda()).logits[0, -1, :1000]
        for other in (adapted, pipeline())
    )
    assert relative_error(found, with_lora) < 0.3 * relative_error(without, with_lora)
    pipe._model.model.layers[0].nar_mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="up_proj has a forward hook"):
        pipe(**SONG)


def sing_at_the_limit(mode, device):
    torch.cuda.set_device(device)
    pipe, request = pipeline(layers=8, vae_channels=64), song(100, 3000, cfg_scale=1.5)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    config = upstream.model_config(pipe)
    needed = memory.needed(config, yk.MODES[mode], 256, memory.Demand(2, 502, 3000, 3000))
    to_convert = memory.needed(config, yk.MODES[mode], 256, memory.SHORTEST._replace(converts=True))
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1.001 * to_convert / total)
    yk.accelerate(pipe, mode)
    torch.cuda.set_per_process_memory_fraction(1.001 * needed / total)
    assert len(pipe(**request).latents) == 3000
    assert torch.cuda.max_memory_allocated() > 0.6 * needed
    torch.cuda.set_per_process_memory_fraction(0.99 * needed / total)
    fix = "lower max_tokens" if "small" in mode else "use one of the modes"
    with pytest.raises(ValueError, match=fix):
        pipe(**request, on_token=pytest.fail)


@pytest.mark.parametrize("mode", sorted(yk.MODES.keys() - {"off", "lowmem"}))
def test_a_mode_runs_in_the_memory_that_it_asks_for_and_is_refused_below(mode):
    # The limit is on a whole process, and this one holds other tests' models.
    subprocess.run([sys.executable, __file__, mode, str(torch.cuda.current_device())], check=True)


if __name__ == "__main__":
    sing_at_the_limit(sys.argv[1], int(sys.argv[2]))
