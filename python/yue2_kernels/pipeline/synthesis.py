"""The pipeline's NAR stage. It keeps YuE2's chunks, noise and solver, and runs our layers."""

from collections.abc import Callable
from typing import Protocol

import torch

from yue2_kernels.acoustic.velocity import VelocityField
from yue2_kernels.decode.prefill import prefill
from yue2_kernels.decode.token_pass import new_cache
from yue2_kernels.formats.kv_cache import HandOff
from yue2_kernels.interfaces import Model, Pipeline, SongRequest
from yue2_kernels.layerwise.state import original, state_of
from yue2_kernels.pipeline.staging import OWN_NAR
from yue2_kernels.pipeline.upstream import upstream_module


class _Plan(Protocol):
    request: SongRequest
    prefix: list[int]
    abc_ids: list[int]


class _Semantic(Protocol):
    plan: _Plan
    tokens: list[int]


def _conditioning(pipe: Pipeline, model: Model, tokens: list[int]) -> HandOff:
    """Return the KV cache that the semantic phase left for these tokens, or else compute it."""
    waiting = state_of(model).hand_offs
    for index, hand_off in enumerate(waiting):
        if hand_off.tokens == tokens:
            return waiting.pop(index)
    pipe._load_model()
    cache = new_cache(model, 1, len(tokens))
    prefill(model, [tokens], cache)
    return HandOff(tokens, cache, 0)


def synthesize(
    pipe: Pipeline, semantic: _Semantic, *, cancelled: Callable[[], bool] | None = None
) -> object:
    """Replace the pipeline's `synthesize`, which turns semantic tokens into latents."""
    model = pipe._model or pipe._load_model()
    flags = state_of(model).flags
    # The pipeline's own method also reports an argument that is wrong.
    if not flags & OWN_NAR or not _is_intact(pipe, semantic):
        return original(pipe, "synthesize")(semantic, cancelled=cancelled)
    nar, plan, config = upstream_module(pipe, "nar"), semantic.plan, pipe.generation_config
    chunks = nar.song_chunks(plan.prefix, semantic.tokens, plan.request.seed, config.context)
    latents = []
    total = config.ode_steps * len(chunks)
    with pipe._status("Synthesizing audio", total=total, unit="steps") as status:
        for chunk in chunks:
            with torch.inference_mode():
                conditioning = _conditioning(pipe, model, chunk.ar_tokens)
                pipe._load_model(for_nar=True)
                field = VelocityField(model, chunk, conditioning, flags)
            del conditioning
            latents.append(
                nar.CachedNAR.solve(field, config.ode_steps, cancelled, lambda *_: status.advance())
            )
            del field
    return torch.cat(latents).numpy()


def _is_intact(pipe: Pipeline, semantic: _Semantic) -> bool:
    """Say whether `semantic` passes the checks of the pipeline's own `synthesize`."""
    if not isinstance(semantic, upstream_module(pipe, "pipeline").SemanticResult):
        return False
    plan, protocol = semantic.plan, upstream_module(pipe, "protocol")
    return bool(protocol.token_prefixes(plan.request, pipe.tokenizer, plan.abc_ids) == plan.prefix)
