"""The pipeline's NAR stage: YuE2's chunks, noise and solver, around our velocity."""

from collections.abc import Callable

import torch

from yue2_kernels.caches import HandOff
from yue2_kernels.flow import Flow
from yue2_kernels.passes import new_cache
from yue2_kernels.prefill import prefill
from yue2_kernels.public import public_module
from yue2_kernels.state import OWN_NAR, Module, original, state_of


def _conditioning(pipe: Module, model: Module, tokens: list[int]) -> HandOff:
    """The cache that the semantic phase left for these tokens, or else a new one."""
    waiting = state_of(model).hand_offs
    for index, hand_off in enumerate(waiting):
        if hand_off.tokens == tokens:
            return waiting.pop(index)
    pipe._load_model()
    cache = new_cache(model, 1, len(tokens))
    prefill(model, [tokens], cache)
    return HandOff(tokens, cache, 0)


def synthesize(
    pipe: Module, semantic: Module, *, cancelled: Callable[[], bool] | None = None
) -> object:
    model = pipe._model or pipe._load_model()
    flags = state_of(model).flags
    # The pipeline also has the words for an argument that is wrong.
    if not flags & OWN_NAR or not _is_intact(pipe, semantic):
        return original(pipe, "synthesize")(semantic, cancelled=cancelled)
    nar, plan, config = public_module(pipe, "nar"), semantic.plan, pipe.generation_config
    chunks = nar.song_chunks(plan.prefix, semantic.tokens, plan.request.seed, config.context)
    latents = []
    total = config.ode_steps * len(chunks)
    with pipe._status("Synthesizing audio", total=total, unit="steps") as status:
        for chunk in chunks:
            with torch.inference_mode():
                conditioning = _conditioning(pipe, model, chunk.ar_tokens)
                pipe._load_model(for_nar=True)
                flow = Flow(
                    model, chunk, conditioning, "lazy_handoff" in flags, "nar_graph" in flags
                )
            del conditioning
            latents.append(
                nar.CachedNAR.solve(flow, config.ode_steps, cancelled, lambda *_: status.advance())
            )
            del flow
    return torch.cat(latents).numpy()


def _is_intact(pipe: Module, semantic: Module) -> bool:
    if not isinstance(semantic, public_module(pipe, "pipeline").SemanticResult):
        return False
    plan, protocol = semantic.plan, public_module(pipe, "protocol")
    return bool(protocol.token_prefixes(plan.request, pipe.tokenizer, plan.abc_ids) == plan.prefix)
