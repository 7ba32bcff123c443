"""Generates a phase's tokens with sampling inside the graph, so the host need not keep up."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from yue2_kernels import heads
from yue2_kernels.decoder import GraphDecoder
from yue2_kernels.loading import decode_kernel
from yue2_kernels.state import Module, state_of
from yue2_kernels.vocabulary import find_phase

# With lookahead, two batches are queued, so at most 15 tokens are computed past the end.
_BATCH, _QUEUED_BATCHES = 8, 2


class SamplingDecoder(GraphDecoder):
    """Feeds each sampled token back on the GPU. `sampling` is public YuE2's `Sampling`."""

    def __init__(
        self,
        model: Module,
        prefixes: Sequence[Sequence[int]],
        sampling: Module,
        seed: int,
        phase: str,
        cfg_scale: float = 1.0,
        legacy_off: bool = False,
        capture: bool = True,
    ) -> None:
        self._subset = subset = find_phase(phase)
        super().__init__(model, prefixes, sampling.max_tokens, capture=capture, phase=phase)
        self._count = torch.zeros_like(self.token)
        self._history = self.token.new_zeros(self.max_tokens)
        self._rules = {
            "first_token": subset.spans[0].start,
            "end_index": subset.end_index,
            "end_token": subset.end_token,
            "guidance": cfg_scale,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "penalty": sampling.repetition_penalty,
            "window": sampling.penalty_window,
            "min_tokens": sampling.min_tokens,
            "legacy": legacy_off,
            "seed": seed % 2**63,
        }

    @torch.inference_mode()
    def start(self) -> None:
        """Read the prefixes, and draw the first token."""
        self._draw(self._subset.select(self._read_prefixes()))
        if self.capture and self.max_tokens > 1:
            self._record(self._next_token, [self._count])

    @torch.inference_mode()
    def advance(self) -> None:
        """Queue one more token."""
        self._check_budget()
        self._advance(self._next_token)

    def tokens(self, lookahead: bool) -> Iterator[int]:
        """All tokens up to `max_tokens`. The caller stops at the end token."""
        batch, depth = (_BATCH, _QUEUED_BATCHES) if lookahead else (1, 1)
        arriving: deque[tuple[Tensor, torch.cuda.Event]] = deque()
        requested = 0
        while arriving or requested < self.max_tokens:
            while len(arriving) < depth and requested < self.max_tokens:
                stop = min(requested + batch, self.max_tokens) if requested else 1
                while self.steps + 1 < stop:
                    self.advance()
                copy = self._history[requested:stop].to("cpu", non_blocking=True)
                arriving.append((copy, torch.cuda.current_stream(self.device).record_event()))
                requested = stop
            copy, event = arriving.popleft()
            event.synchronize()
            yield from copy.tolist()

    def _draw(self, logits: Tensor) -> None:
        decode_kernel().sample(logits, self._count, self._history, self.token, **self._rules)

    def _next_token(self) -> None:
        self._draw(heads.phase_logits(self.model.lm_head, self._hidden(), self._subset))
        self.positions += 1


def generate_tokens(
    model: Module,
    prefix: Sequence[int],
    sampling: Module,
    seed: int,
    phase: str,
    negative: Sequence[int] | None = None,
    cfg_scale: float = 1.0,
    legacy_off: bool = False,
    cancelled: Callable[[], bool] | None = None,
    on_token: Callable[[str, int], object] | None = None,
    use_cuda_graph: bool = True,
) -> tuple[list[int], dict[str, object], bool]:
    """As public YuE2's function: the tokens before the end, timings, and whether it was cut."""
    prefixes = [prefix]
    if cfg_scale != 1:
        if negative is None:
            raise ValueError("guidance needs a negative prefix; pass one, or a cfg_scale of 1")
        prefixes.append(negative)

    def check_cancelled() -> None:
        if cancelled and cancelled():
            raise InterruptedError(f"Cancelled during {phase}")

    check_cancelled()
    start = time.perf_counter()
    decoder = SamplingDecoder(
        model, prefixes, sampling, seed, phase, cfg_scale, legacy_off, use_cuda_graph
    )
    history: list[int] = []
    ended, first_token_seconds = False, 0.0
    try:
        decoder.start()
        torch.cuda.synchronize(decoder.device)
        prefill_seconds = time.perf_counter() - start
        for token in decoder.tokens(state_of(model).lookahead):
            check_cancelled()
            if token < 0:
                raise FloatingPointError(
                    f"the model gave no finite logit at {phase} token {len(history)}"
                )
            first_token_seconds = first_token_seconds or time.perf_counter() - start
            if on_token:
                on_token(phase, token)
            if ended := token == find_phase(phase).end_token:
                break
            history.append(token)
    finally:
        decoder.close()
    seconds, count = time.perf_counter() - start, len(history) + ended
    timing: dict[str, object] = {
        "seconds": seconds,
        "prefill_seconds": prefill_seconds,
        "ttft_seconds": first_token_seconds,
        "output_tokens": count,
        "content_tokens": len(history),
        "output_tps": count / seconds,
        "prefix_tokens": len(prefix),
        "cfg_branches": len(prefixes),
        "execution": "cuda_graph" if use_cuda_graph else "eager",
        "attention": decoder.attention_backend,
    }
    return history, timing, not ended
