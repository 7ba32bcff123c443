"""Generates whole songs, alone or up to four at once."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from yue2_kernels.decode.generation import Generated, Job, generate
from yue2_kernels.interfaces import Pipeline, Sampling, Song
from yue2_kernels.layerwise.state import original, state_of
from yue2_kernels.pipeline import memory
from yue2_kernels.pipeline.request import request_of
from yue2_kernels.pipeline.upstream import is_upstream, model_config, upstream_module

# With guidance each has two rows, and the kernels take eight.
MAX_SONGS = 4
_PHASES = ("abc", "semantic")
_CALL_OPTIONS = ("abc_sampling", "semantic_sampling", "cancelled", "on_token")


def _run_phase(pipe: Pipeline, jobs: Sequence[Job], phase: str) -> list[Generated]:
    model = pipe._load_model()
    state = state_of(model)
    state.hand_offs = []
    label = "Planning score" if phase == "abc" else "Generating song"
    with pipe._status(label, unit="tokens") as status:

        def counted(job: Job) -> Job:
            def on_token(token_phase: str, token: int) -> None:
                status.advance()
                if job.on_token:
                    job.on_token(token_phase, token)

            return replace(job, on_token=on_token)

        graphs = getattr(pipe, "backend", "torch") != "torch-eager"
        hand_off = phase == "semantic" and "kv_handoff" in state.flags
        results = generate(model, [counted(job) for job in jobs], phase, graphs, hand_off)
        if any(result.truncated for result in results):
            status.finish(status="truncated")
        return results


def generate_phase(
    pipe: Pipeline, prefix: Sequence[int], sampling: Sampling, seed: int, phase: str, **options: Any
) -> Generated:
    """Replace the pipeline's `_generate`."""
    job = Job(prefix, sampling, seed, **options)
    if is_upstream(pipe):
        frames = sampling.max_tokens * (phase == "semantic")
        demand = memory.Demand(len(job.prefixes), len(prefix), sampling.max_tokens, frames)
        _check_memory(pipe, demand)
    return _run_phase(pipe, [job], phase)[0]


def _drop_hand_offs(pipe: Pipeline) -> None:
    if pipe._model is not None:
        state_of(pipe._model).hand_offs = []


def _check_memory(pipe: Pipeline, demand: memory.Demand) -> None:
    _drop_hand_offs(pipe)
    config = model_config(pipe)
    # A request that is too long for the context is told that instead.
    if demand.prefix + demand.tokens <= config.max_position_embeddings:
        memory.check(pipe, config, request_of(pipe).mode, demand)


def _demand(pipe: Pipeline, songs: Sequence[Mapping[str, object]]) -> memory.Demand:
    """Return the most that these calls of the pipeline can ask for, and check their arguments."""
    protocol, defaults = upstream_module(pipe, "protocol"), pipe.generation_config
    rows = prefix = tokens = 0
    for song in songs:
        request = pipe._request(**{k: v for k, v in song.items() if k not in _CALL_OPTIONS})
        abc = protocol.resolve_sampling(song.get("abc_sampling"), defaults.abc)
        semantic = protocol.resolve_sampling(song.get("semantic_sampling"), defaults.semantic)
        planned = request.cot != "off" and request.abc is None
        length = len(protocol.token_prefixes(request, pipe.tokenizer)) + planned * abc.max_tokens
        rows += 1 if request.guidance == 1 else 2
        prefix, tokens = max(prefix, length + 2), max(tokens, semantic.max_tokens)
    tokens = min(tokens, defaults.context)
    return memory.Demand(rows, min(prefix, defaults.context - tokens), tokens, tokens)


def one_song(
    pipe: Pipeline, style: object = None, lyrics: object = None, **options: object
) -> Song:
    """Replace the pipeline's `__call__`."""
    _check_memory(pipe, _demand(pipe, [{"style": style, "lyrics": lyrics, **options}]))
    pipe._load_model()
    try:
        return original(pipe, "__call__")(style, lyrics, **options)
    finally:
        _drop_hand_offs(pipe)


class _NeedsTokensError(Exception):
    """Stops a call of the pipeline at the point where it asks for tokens."""

    def __init__(self, phase: str, job: Job) -> None:
        self.phase, self.job = phase, job


def _replaying(known: Sequence[Generated]) -> Callable[..., Generated]:
    """Make a `_generate` that returns the known results in turn, and then raises."""
    answers = deque(known)

    def answer(
        prefix: Sequence[int], sampling: Sampling, seed: int, phase: str, **options: Any
    ) -> Generated:
        if not answers:
            raise _NeedsTokensError(phase, Job(prefix, sampling, seed, **options))
        return answers.popleft()

    return answer


def generate_songs(pipe: Pipeline, songs: Sequence[Mapping[str, object]]) -> list[Song]:
    """Generate several songs. Each is given as the keyword arguments of a call of `pipe`.

    Their token stages run at once, and the later stages one song after another. So that the
    pipeline alone decides what a song means, it is called for each one up to the point where it
    asks for tokens, and called again when all the songs' tokens are there.
    """
    request_of(pipe)
    if not isinstance(songs, Sequence) or not all(isinstance(song, Mapping) for song in songs):
        raise ValueError("songs must be a list of dicts, such as [{'style': ..., 'lyrics': ...}]")
    if not 1 <= len(songs) <= MAX_SONGS:
        raise ValueError(f"generate_songs takes 1 to {MAX_SONGS} songs, not {len(songs)}")
    _check_memory(pipe, _demand(pipe, songs))
    start = time.perf_counter()
    pipe._load_model()
    known: list[list[Generated]] = [[] for _ in songs]

    def call(index: int) -> Song:
        vars(pipe)["_generate"] = _replaying(known[index])
        return original(pipe, "__call__")(**songs[index])

    try:
        for phase in _PHASES:
            jobs = {}
            for index in range(len(songs)):
                try:
                    call(index)
                except _NeedsTokensError as need:
                    if need.phase == phase:
                        jobs[index] = need.job
            generated = _run_phase(pipe, list(jobs.values()), phase) if jobs else []
            for index, tokens in zip(jobs, generated, strict=True):
                known[index].append(tokens)
        results = []
        for index in range(len(songs)):
            results.append(result := call(index))
            result.timing["e2e_seconds"] = time.perf_counter() - start
        return results
    finally:
        vars(pipe).pop("_generate", None)
        _drop_hand_offs(pipe)
