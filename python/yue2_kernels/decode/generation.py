"""Generates a phase's tokens. Sampling runs inside the graph, so the GPU never waits for Python."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from yue2_kernels.decode.decoder import Decoder
from yue2_kernels.formats.kv_cache import HandOff
from yue2_kernels.interfaces import Model, Sampling
from yue2_kernels.kernels.loading import decode_kernel
from yue2_kernels.layerwise import heads
from yue2_kernels.layerwise.state import state_of
from yue2_kernels.vocabulary import MUSIC_END, find_phase

# With lookahead, two batches are queued, so at most 15 tokens are computed past the end.
_BATCH, _QUEUED_BATCHES = 8, 2
# A position that stays negative however many steps follow.
_IDLE = -(2**40)


class Generated(NamedTuple):
    """The result of one phase, as public YuE2's `generate_tokens` returns it."""

    tokens: list[int]  # Without the end token.
    timing: dict[str, object]
    truncated: bool


@dataclass
class Job:
    """One song's work in a phase. The fields are arguments of public YuE2's `generate_tokens`."""

    prefix: Sequence[int]
    sampling: Sampling
    seed: int
    negative: Sequence[int] | None = None
    cfg_scale: float = 1.0
    legacy_off: bool = False
    cancelled: Callable[[], bool] | None = None
    on_token: Callable[[str, int], object] | None = None

    @property
    def prefixes(self) -> list[Sequence[int]]:
        """The song's prefix, and with guidance also the negative one."""
        if self.cfg_scale == 1:
            return [self.prefix]
        if self.negative is None:
            raise ValueError("guidance needs a negative prefix; pass one, or a cfg_scale of 1")
        return [self.prefix, self.negative]


class SamplingDecoder(Decoder):
    """Feeds each song's sampled token back on the GPU."""

    def __init__(self, model: Model, jobs: Sequence[Job], phase: str, capture: bool = True) -> None:
        self._phase, self._jobs = find_phase(phase), jobs
        super().__init__(model, [(job.prefixes, job.sampling.max_tokens) for job in jobs], capture)
        starts = itertools.accumulate((len(job.prefixes) for job in jobs), initial=0)
        self._rows = [slice(*pair) for pair in itertools.pairwise(starts)]
        self._counts = torch.zeros_like(self.token)
        self._history = self.token.new_zeros(len(jobs), self.max_tokens)
        self._side_streams = [torch.cuda.Stream(self.device) for _ in jobs[1:]]

    @torch.inference_mode()
    def start(self) -> None:
        """Read the prefixes, and draw the first tokens."""
        self._draw(self._phase.select(self._prefill()))
        self._capture_step(self._next_token, [self._counts])

    @torch.inference_mode()
    def advance(self) -> None:
        """Queue one more token."""
        self._check_can_step()
        for song, job in enumerate(self._jobs):
            if self.steps + 1 == job.sampling.max_tokens:
                self.retire(song)
        self._advance(self._next_token)

    @torch.inference_mode()
    def retire(self, song: int) -> None:
        """Make a song's rows idle from the next queued step on, so that they store nothing."""
        self.positions[self._rows[song]].fill_(_IDLE)

    def tokens(self, lookahead: bool) -> Iterator[list[int]]:
        """Yield each step's token for every song, up to the highest limit."""
        batch, depth = (_BATCH, _QUEUED_BATCHES) if lookahead else (1, 1)
        arriving: deque[tuple[Tensor, torch.cuda.Event]] = deque()
        requested = 0
        while arriving or requested < self.max_tokens:
            while len(arriving) < depth and requested < self.max_tokens:
                stop = min(requested + batch, self.max_tokens) if requested else 1
                while self.steps + 1 < stop:
                    self.advance()
                copy = self._history[:, requested:stop].contiguous().to("cpu", non_blocking=True)
                arriving.append((copy, torch.cuda.current_stream(self.device).record_event()))
                requested = stop
            copy, event = arriving.popleft()
            event.synchronize()
            yield from copy.T.tolist()

    def failure(self, count: int) -> Exception:
        """Return the error that explains why no token followed the first `count`."""
        if self._pass.stalled():
            return RuntimeError(
                "the decoder's blocks waited for each other for seconds and gave up; "
                "try again, or use a W4A4 mode such as 'fast'"
            )
        return FloatingPointError(
            f"the model gave no finite logit at {self._phase.name} token {count}"
        )

    @torch.inference_mode()
    def hand_off(self, songs: Sequence[Sequence[int]]) -> list[HandOff]:
        """Add each song's last token and MUSIC_END to its cache, for the NAR stage."""
        wholes = [[*job.prefix, *s, MUSIC_END] for job, s in zip(self._jobs, songs, strict=True)]
        for back in (2, 1):
            for song, whole in enumerate(wholes):
                self.token[song].fill_(whole[-back])
                self.positions[self._rows[song]].fill_(len(whole) - back)
            self._run_layers()
        pairs = zip(wholes, self._rows, strict=True)
        return [HandOff(whole, self.cache, rows.start) for whole, rows in pairs]

    def _draw(self, logits: Tensor) -> None:
        """Sample each song's token. A sampler fills little of the GPU, so they run side by side."""
        main = torch.cuda.current_stream(self.device)
        for song, stream in enumerate(self._side_streams, 1):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                self._sample(song, logits)
        self._sample(0, logits)
        for stream in self._side_streams:
            main.wait_stream(stream)

    def _sample(self, song: int, logits: Tensor) -> None:
        phase, job = self._phase, self._jobs[song]
        decode_kernel().sample(
            logits[self._rows[song]],
            self._counts[song : song + 1],
            self._history[song],
            self.token[song : song + 1],
            first_token=phase.spans[0].start,
            end_index=phase.end_index,
            end_token=phase.end_token,
            guidance=job.cfg_scale,
            temperature=job.sampling.temperature,
            top_k=job.sampling.top_k,
            top_p=job.sampling.top_p,
            penalty=job.sampling.repetition_penalty,
            window=job.sampling.penalty_window,
            min_tokens=job.sampling.min_tokens,
            legacy=job.legacy_off,
            seed=job.seed % 2**63,
        )

    def _next_token(self) -> None:
        self._draw(heads.phase_logits(self.model.lm_head, self._run_layers(), self._phase))
        self.positions += 1


def generate(
    model: Model, jobs: Sequence[Job], phase: str, capture: bool, hand_off: bool = False
) -> list[Generated]:
    """Run one phase of several songs at once. `hand_off` keeps their cache for the NAR stage."""

    def check_cancelled() -> None:
        if any(job.cancelled and job.cancelled() for job in jobs):
            raise InterruptedError(f"Cancelled during {phase}")

    check_cancelled()
    start, end_token = time.perf_counter(), find_phase(phase).end_token
    decoder = SamplingDecoder(model, jobs, phase, capture)
    histories: list[list[int]] = [[] for _ in jobs]
    ended: dict[int, bool] = {}  # For each finished song, whether it gave the end token.
    first_token_seconds = 0.0
    try:
        decoder.start()
        torch.cuda.synchronize(decoder.device)
        prefill_seconds = time.perf_counter() - start
        for tokens in decoder.tokens("lookahead" in state_of(model).flags):
            check_cancelled()
            first_token_seconds = first_token_seconds or time.perf_counter() - start
            for song, (job, token, history) in enumerate(zip(jobs, tokens, histories, strict=True)):
                if song in ended:
                    continue
                if token < 0:
                    raise decoder.failure(len(history))
                if job.on_token:
                    job.on_token(phase, token)
                if token != end_token:
                    history.append(token)
                if token == end_token or len(history) == job.sampling.max_tokens:
                    ended[song] = token == end_token
                    decoder.retire(song)
            if len(ended) == len(jobs):
                break
        if hand_off:
            state_of(model).hand_offs = decoder.hand_off(histories)
    finally:
        decoder.close()
    seconds = time.perf_counter() - start
    results: list[Generated] = []
    for song, (job, history) in enumerate(zip(jobs, histories, strict=True)):
        count = len(history) + ended[song]
        timing: dict[str, object] = {
            "seconds": seconds,
            "prefill_seconds": prefill_seconds,
            "ttft_seconds": first_token_seconds,
            "output_tokens": count,
            "content_tokens": len(history),
            "output_tps": count / seconds,
            "prefix_tokens": len(job.prefix),
            "cfg_branches": len(job.prefixes),
            "execution": "cuda_graph" if capture else "eager",
            "attention": decoder.attention_backend,
        }
        results.append(Generated(history, timing, not ended[song]))
    return results


def generate_tokens(
    model: Model,
    prefix: Sequence[int],
    sampling: Sampling,
    seed: int,
    phase: str,
    negative: Sequence[int] | None = None,
    cfg_scale: float = 1.0,
    legacy_off: bool = False,
    cancelled: Callable[[], bool] | None = None,
    on_token: Callable[[str, int], object] | None = None,
    use_cuda_graph: bool = True,
) -> Generated:
    """Generate one song's tokens for a phase, as public YuE2's function of this name does."""
    job = Job(prefix, sampling, seed, negative, cfg_scale, legacy_off, cancelled, on_token)
    return generate(model, [job], phase, use_cuda_graph)[0]
