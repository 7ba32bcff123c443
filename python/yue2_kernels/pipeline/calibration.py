"""Finds the inputs that each projection meets, from songs that the model samples itself.

4-bit rounding uses them to keep each projection's output close to the original's.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from yue2_kernels.decode.generation import Job, generate
from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.formats.rotated import shrunk
from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.layerwise.state import state_of
from yue2_kernels.pipeline.conversion import convert, convert_layers
from yue2_kernels.pipeline.staging import keep_only
from yue2_kernels.pipeline.upstream import upstream_module

# The style and the lyrics of as many songs as the token kernel has rows.
_PROMPTS = (
    ("English, piano ballad, slow, female vocal", "[Verse]\nThe rain has left the window grey"),
    ("English, punk rock, fast, shouted male vocal", "[Chorus]\nKick the door and cut the lights"),
    ("Mandarin, acoustic pop, warm, male vocal", "[Verse]\n清晨的街道还没有醒来\n我带着行李等车"),
    ("English, hip hop, heavy bass, rap", "[Verse]\nCounting coins on the midnight train"),
    ("Japanese, synth pop, bright, female vocal", "[Chorus]\n夏の終わりの駅で\n君の名前を呼んだ"),
    ("Spanish, salsa, brass and percussion, choir", "[Verse]\nBaila la calle cuando cae el sol"),
    ("English, jazz trio, brushed drums, smoky vocal", "[Bridge]\nOne more glass, one more lie"),
    ("orchestral, cinematic, strings, instrumental", "[Intro]\n[Instrumental]\n[Outro]"),
)
# With these the sample has twice as many tokens as the widest projection has inputs.
SONGS, ABC_TOKENS, SEMANTIC_TOKENS = len(_PROMPTS), 384, 1152


def _sharing_copy(model: Model) -> Model:
    """Copy the modules but not the weights, so that converting the copy leaves the model alone."""
    views = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, views | {id(b): b.detach() for b in model.buffers()})


def sample_songs(pipe: Pipeline, model: Model) -> list[list[int]]:
    """Sample the start of eight songs, with an INT8 copy of the model that fits a small card."""
    sampler = _sharing_copy(model)
    convert(sampler, {"int8_heads", "int8_embed"}, pipe.device)
    convert_layers(sampler, "int8", pipe.device)
    keep_only(sampler, "tokens", pipe.device)
    state = state_of(sampler)
    state.flags, state.w8a8 = frozenset({"lookahead", "int8_kv"}), True

    protocol = upstream_module(pipe, "protocol")
    requests = [protocol.SongRequest(*prompt) for prompt in _PROMPTS]
    sampled: Sequence[list[int] | None] = [None] * len(requests)
    for phase, count in (("abc", ABC_TOKENS), ("semantic", SEMANTIC_TOKENS)):
        limits = {"min_tokens": count, "max_tokens": count}
        sampling = protocol.resolve_sampling(limits, getattr(protocol.GenerationConfig(), phase))
        jobs = [
            Job(protocol.token_prefixes(request, pipe.tokenizer, score), sampling, seed)
            for seed, (request, score) in enumerate(zip(requests, sampled, strict=True))
        ]
        sampled = tokens = [result.tokens for result in generate(sampler, jobs, phase, True)]
    return [[*job.prefix, *song] for job, song in zip(jobs, tokens, strict=True)]


def input_moments(linears: Sequence[nn.Module], run: Callable[[], object]) -> list[Tensor]:
    """Call `run`, and estimate the second moments of the inputs that each linear gets in it."""
    moments: dict[nn.Module, Tensor] = {}
    samples = dict.fromkeys(linears, 0)

    def record(linear: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2).float()
        moments[linear] = moments[linear].addmm_(x.T, x) if linear in moments else x.T @ x
        samples[linear] += len(x)

    with ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_pre_hook(record))
        run()
    return [shrunk(moments[linear], samples[linear]) for linear in linears]


# cuDNN's attention would make a plan for each song's length.
@sdpa_kernel(SDPBackend.FLASH_ATTENTION)
def _run_layer(model: Model, layer: nn.Module, states: list[Tensor]) -> None:
    """Take the songs through a layer, whose BF16 weights are copied to their device."""
    device = states[0].device
    weights = {k: v.to(device) for k, v in layer.named_parameters() if not k.startswith("nar_")}
    for index, x in enumerate(states):
        angles = model.model.rotary_emb(torch.arange(x.shape[1], device=device)[None])
        states[index] = torch.func.functional_call(layer, weights, (x, *angles))


def layer_moments(
    model: Model, songs: Sequence[Sequence[int]], device: torch.device
) -> Iterator[list[Tensor]]:
    """Yield, for one layer after the other, the input moments of its groups of projections."""
    embed = model.model.embed_tokens
    states = [embed(torch.tensor([song], device=embed.weight.device)).to(device) for song in songs]
    for layer in model.model.layers:
        linears = [group.layers[0] for group in HalfLayer.ar(layer).groups()]
        yield input_moments(linears, functools.partial(_run_layer, model, layer, states))
