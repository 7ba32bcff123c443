"""Decodes with one CUDA graph for each token. GraphDecoder has the interface of YuE2's GraphAR."""

from collections.abc import Callable, Sequence
from numbers import Integral

import torch
from torch import Tensor

from yue2_kernels.decode.prefill import prefill
from yue2_kernels.decode.requirements import check_model
from yue2_kernels.decode.token_pass import new_cache, new_pass
from yue2_kernels.interfaces import Config, Model
from yue2_kernels.layerwise import heads
from yue2_kernels.vocabulary import find_phase


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_request(config: Config, prefixes: Sequence[Sequence[int]], max_tokens: int) -> None:
    if len(prefixes) not in (1, 2):
        raise ValueError("the decoder takes one prefix, or two with guidance")
    if not _is_integer(max_tokens) or max_tokens < 1:
        raise ValueError(f"max_tokens must be a positive integer, not {max_tokens!r}")
    for prefix in prefixes:
        if not prefix or not all(_is_integer(t) and 0 <= t < config.vocab_size for t in prefix):
            raise ValueError("a prefix must hold at least one token id, all in the vocabulary")
        if len(prefix) + max_tokens > config.max_position_embeddings:
            raise ValueError(
                f"a prefix of {len(prefix)} and {max_tokens} new tokens exceed the context of "
                f"{config.max_position_embeddings}; lower max_tokens"
            )


class Decoder:
    """The cache, positions and graph for a batch of songs.

    Each song is its prefixes and its most new tokens. It has one prefix, or two with guidance. Each
    prefix is a row of the batch, and a song's rows are fed the same `token`.
    """

    attention_backend = "yue2_kernels"

    def __init__(
        self, model: Model, songs: Sequence[tuple[Sequence[Sequence[int]], int]], capture: bool
    ) -> None:
        listed = [([list(prefix) for prefix in prefixes], limit) for prefixes, limit in songs]
        for song in listed:
            _check_request(model.config, *song)
        self.device = model.model.norm.weight.device
        check_model(model, self.device, quantized=True)
        self.model, self.capture = model, capture
        self.prefixes = [prefix for prefixes, _ in listed for prefix in prefixes]
        self.max_tokens = int(max(limit for _, limit in listed))
        self.ready, self.closed, self.steps = False, False, 0
        self.graph: torch.cuda.CUDAGraph | None = None

        self.branches = len(self.prefixes)
        self.capacity = max(len(p) + limit for prefixes, limit in listed for p in prefixes)
        # One more position, for the end token of a cache that is handed on.
        self.cache = new_cache(model, self.branches, self.capacity + 1)
        self._pass = new_pass(model, self.cache, some_idle=len(listed) > 1)
        self.positions = torch.tensor(list(map(len, self.prefixes)), device=self.device)
        self.token = torch.zeros(len(listed), dtype=torch.int64, device=self.device)
        owners = [song for song, (prefixes, _) in enumerate(listed) for _ in prefixes]
        self._owners = torch.tensor(owners, device=self.device)
        self._captured_weights: list[Tensor] = []

    def close(self) -> None:
        """Free the graph and the cache."""
        if self.closed:
            return
        if self.graph:
            torch.cuda.synchronize(self.device)
        self.graph, self.closed = None, True
        del self.cache, self._pass, self._captured_weights

    def _check_can_step(self) -> None:
        if self.closed or not self.ready:
            raise RuntimeError("call prefill before step, and neither after close")
        if self.steps >= self.max_tokens - 1:
            raise ValueError(f"all {self.max_tokens} tokens have been predicted")

    def _prefill(self) -> Tensor:
        if self.closed or self.ready:
            raise RuntimeError("call prefill once, before close")
        logits = prefill(self.model, self.prefixes, self.cache)
        self.ready = True
        return logits

    def _run_layers(self) -> Tensor:
        """Feed `token` to the rows, and return the head's input."""
        tokens = self.token[self._owners] if 1 < len(self.token) < self.branches else self.token
        x = self.model.model.embed_tokens(tokens[:, None]).expand(self.branches, 1, -1)
        return self._pass(x, self.positions)[:, 0]

    def _advance(self, token_step: Callable[[], None]) -> None:
        if self.graph:
            self.graph.replay()
        else:
            token_step()
        self.steps += 1

    def _capture_step(self, token_step: Callable[[], None], counters: list[Tensor]) -> None:
        """Capture a step. The trial run before it changes `counters`, which are put back."""
        if not self.capture or self.max_tokens == 1:
            return
        saved = [(tensor, tensor.clone()) for tensor in (self.positions, self.token, *counters)]
        with torch.cuda.device(self.device):
            token_step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                token_step()
        for tensor, value in saved:
            tensor.copy_(value)
        # The graph holds bare pointers, which must outlive a careless move of the model.
        weights = (*self.model.parameters(), *self.model.buffers())
        self._captured_weights = [t.detach() for t in weights if t.is_cuda]
        self.graph = graph


class GraphDecoder(Decoder):
    """Stands in for public YuE2's GraphAR: one prefix, or two with guidance.

    `prefill()` predicts the first token, and up to `max_tokens - 1` calls of `step(token)` the
    rest. Logits are valid until the next step. With a `phase`, only its tokens get logits.
    The model must stay on its device until `close()`. With the token kernel, `keys` and `values`
    are empty, as its cache has another layout.
    """

    def __init__(
        self,
        model: Model,
        prefixes: Sequence[Sequence[int]],
        max_tokens: int,
        *,
        capture: bool = True,
        attention_backend: str = "auto",
        fuse_projections: bool = False,
        phase: str | None = None,
    ) -> None:
        """`fuse_projections` is accepted for GraphAR's callers; projections are always grouped."""
        if attention_backend not in ("auto", self.attention_backend):
            raise ValueError(f"attention_backend must be 'auto', not {attention_backend!r}")
        self.phase = find_phase(phase) if phase else None
        super().__init__(model, [(prefixes, max_tokens)], capture)
        self.keys: list[Tensor] = getattr(self.cache, "keys", [])
        self.values: list[Tensor] = getattr(self.cache, "values", [])
        self._logits = torch.empty(0)

    @torch.inference_mode()
    def prefill(self) -> Tensor:
        """Read the prefixes, and return the logits of the first new token."""
        logits = self._prefill()
        self._capture_step(self._predict, [])
        return logits

    @torch.inference_mode()
    def step(self, token: int | Tensor) -> Tensor:
        """Feed a token, and return the logits of the next one."""
        if isinstance(token, Tensor) and token.is_cuda and token.dtype in (torch.int, torch.long):
            self._check_can_step()
            self.token.copy_(token.reshape(1))
        else:
            value = token.item() if isinstance(token, Tensor) else token
            if not _is_integer(value) or not 0 <= value < self.model.config.vocab_size:
                raise ValueError(f"step takes one token id of the vocabulary, not {token!r}")
            self._check_can_step()
            self.token.fill_(value)
        self._advance(self._predict)
        return self._logits

    def close(self) -> None:
        super().close()
        self.keys.clear()
        self.values.clear()
        self._logits = torch.empty(0)

    def _predict(self) -> None:
        self._logits = heads.full_logits(self.model.lm_head, self._run_layers(), self.phase)
        self.positions += 1
