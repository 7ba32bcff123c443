import copy
import functools
import gc

import pytest
import torch
from support.yue2 import pipeline, relative_error
from yue2 import protocol

import yue2_kernels as yk
from yue2_kernels.vocabulary import find_phase

PREFIX, NEGATIVE = list(range(100, 140)), [5, 6, 7]
Sampling = functools.partial(protocol.Sampling, min_tokens=0)


def requested():
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


@functools.cache
def accelerated(mode):
    pipe = pipeline()
    yk.accelerate(pipe, mode)
    return pipe


def song(pipe, seed=1, **options):
    abc = pipe._generate(PREFIX, Sampling(max_tokens=20), seed, "abc", **options)
    guided = {"negative": NEGATIVE, "cfg_scale": 1.5} | options
    return abc[0], pipe._generate(PREFIX, Sampling(max_tokens=30), seed, "semantic", **guided)[0]


@pytest.mark.parametrize("mode", ["exact", "fast", "turbo", "bf16", "int8_small", "w4a8"])
@pytest.mark.parametrize("phase", [None, "abc", "semantic"])
def test_steps_match_the_models_own_forward(mode, phase):
    model, forced = accelerated(mode)._load_model(), [9, 151900, 3, 4, 5]
    graphed, eager = (
        yk.GraphDecoder(model, [PREFIX, NEGATIVE], 6, capture=c, phase=phase) for c in (True, False)
    )
    first = graphed.prefill()
    assert torch.equal(first, eager.prefill())
    for token in forced:
        logits = graphed.step(token)
        assert torch.equal(logits, eager.step(torch.tensor([[token]], device="cuda")))
    subset = find_phase(phase or "semantic")
    for row, prefix in enumerate((PREFIX, NEGATIVE)):
        own = model(torch.tensor([prefix + forced], device="cuda"), logits_to_keep=6).logits[0]
        # A differently rounded value flips 4-bit indices in every later linear, and in a W4 head.
        for found, expected in ((first[row], own[0]), (logits[row], own[-1])):
            assert relative_error(subset.select(found), subset.select(expected)) < (
                0.15 if mode == "turbo" else 0.08 if mode in ("exact", "fast") else 0.025
            )
    if phase:
        assert logits.count_nonzero() <= 2 * subset.size
    with pytest.raises(ValueError, match="all 6 tokens"):
        graphed.step(1)


@pytest.mark.parametrize("mode", yk.MODES)
def test_a_song_keeps_to_its_phases_and_repeats_after_a_trip_to_the_cpu(mode):
    pipe = accelerated(mode)
    abc, semantic = song(pipe)
    assert (len(abc), len(semantic)) == (20, 30)
    assert max(abc) < yk.EOD
    assert all(0 <= token - yk.CODEC_OFFSET < yk.CODEC_SIZE for token in semantic)
    # Public YuE2's NAR stage offloads in inference mode.
    with torch.inference_mode():
        pipe._model.to("cpu")
    assert song(pipe) == (abc, semantic)
    assert song(pipe, seed=2) != (abc, semantic)


def test_an_orbitquant_model_is_taken_as_it_is():
    pipe = pipeline()
    pipe._model = copy.deepcopy(accelerated("exact")._load_model())
    projection = pipe._load_model().model.layers[0].mlp.up_proj
    assert yk.accelerate(pipe).mode == "fast"
    assert pipe._model.model.layers[0].mlp.up_proj is projection
    assert song(pipe) == song(accelerated("fast"))


def test_lookahead_changes_no_token():
    assert song(accelerated("off")) == song(accelerated("exact"))


@pytest.mark.parametrize("mode", ["fast", "bf16", "w4a8"])
def test_greedy_generation_follows_the_stepped_logits(mode):
    model = accelerated(mode)._load_model()
    tokens, _, truncated = yk.generate_tokens(
        model, PREFIX, Sampling(0, repetition_penalty=1, max_tokens=12), 0, "semantic"
    )
    decoder = yk.GraphDecoder(model, [PREFIX], 12, phase="semantic")
    logits = [decoder.prefill(), *(decoder.step(token).clone() for token in tokens[:-1])]
    assert tokens == [
        yk.MUSIC_END + find_phase("semantic").select(row).argmax().item() for row in logits
    ]
    assert truncated


@pytest.mark.parametrize("phase", ["abc", "semantic"])
def test_the_end_token_stops_it_once_min_tokens_allows(phase):
    model, end, heard = (
        copy.deepcopy(accelerated("exact")._load_model()),
        find_phase(phase).end_token,
        [],
    )
    model.model.embed_tokens.weight[:, 0] = 1000
    model.lm_head.weight[end, 0] = 100
    sampling = Sampling(min_tokens=11, max_tokens=100)
    tokens, timing, truncated = yk.generate_tokens(
        model, PREFIX, sampling, 0, phase, on_token=lambda _, t: heard.append(t)
    )
    assert (len(tokens), timing["output_tokens"], truncated) == (11, 12, False)
    assert heard == [*tokens, end]


@pytest.mark.parametrize("mode", ["fast", "w4a8"])
def test_a_run_to_the_context_limit_and_three_songs_leak_nothing(mode):
    accelerated.cache_clear()
    gc.collect()
    gc.disable()
    try:
        pipe, latents = pipeline(), torch.zeros(1, 64)
        yk.accelerate(pipe, mode)
        expected = song(pipe)
        pipe.decode(latents)
        held = requested()
        limit = Sampling(min_tokens=24536, max_tokens=24536)
        assert len(pipe._generate(PREFIX, limit, 0, "semantic")[0]) == 24536
        for _ in range(3):
            song(pipe)
            pipe.decode(latents)
            assert pipe._model.lm_head.weight.is_cuda
        with pytest.raises(InterruptedError):
            song(pipe, cancelled=iter([False, False, True]).__next__)
        song(pipe)
        # The allocator may give a larger block than was asked for.
        assert requested() == held
        pipe.close()
        assert requested() < held - 700e6
        assert song(pipe) == expected
    finally:
        gc.enable()


def test_too_long_a_request_and_a_wrong_model_change_nothing():
    with pytest.raises(ValueError, match="exceed the context of 24576"):
        accelerated("fast")._generate(PREFIX, Sampling(max_tokens=24537), 0, "abc")
    pipe = pipeline()
    pipe._load_model().half()
    with pytest.raises(ValueError, match=r"load it as torch\.bfloat16"):
        yk.accelerate(pipe)
    assert type(pipe) is type(pipeline())
    assert type(pipe._model.model.layers[0].mlp.up_proj) is torch.nn.Linear
