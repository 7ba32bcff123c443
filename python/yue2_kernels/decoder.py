"""A decoder with the interface of public YuE2's GraphAR, for W4A4 models."""

from collections.abc import Callable, Sequence
from numbers import Integral

import torch
from torch import Tensor

from yue2_kernels import heads
from yue2_kernels.loading import decode_kernel, kernel
from yue2_kernels.profiles import groups
from yue2_kernels.projections import one_launch
from yue2_kernels.state import Module
from yue2_kernels.support import check_model
from yue2_kernels.vocabulary import find_phase


class _PrefillCache:
    """Lets the model's own prefill write one row of the decoder's cache."""

    def __init__(self, keys: list[Tensor], values: list[Tensor], row: int) -> None:
        self._keys, self._values, self._row = keys, values, row

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(
        self, key: Tensor, value: Tensor, layer_idx: int, cache_kwargs: object = None
    ) -> tuple[Tensor, Tensor]:
        for cache, new in ((self._keys, key), (self._values, value)):
            cache[layer_idx][self._row, : new.shape[2]] = new[0].transpose(0, 1)
        return key, value


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


class GraphDecoder:
    """Decodes one prefix, or two with guidance. One CUDA graph runs a whole token.

    `prefill()` predicts the first token, and up to `max_tokens - 1` calls of `step(token)` the
    rest. Logits are valid until the next step. With a `phase`, only its tokens get logits.
    The model must stay on its device until `close()`.
    """

    attention_backend = "yue2_kernels"

    def __init__(
        self,
        model: Module,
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
        self.prefixes = [list(prefix) for prefix in prefixes]
        self._check_request(model.config, max_tokens)
        self.device = model.model.norm.weight.device
        check_model(model, self.device, quantized=True)
        self.model, self.max_tokens, self.capture = model, int(max_tokens), capture
        self.phase = find_phase(phase) if phase else None
        self.ready, self.closed, self.steps = False, False, 0
        self.graph: torch.cuda.CUDAGraph | None = None

        lengths = list(map(len, self.prefixes))
        self.branches, self.capacity = len(lengths), max(lengths) + self.max_tokens
        shape = (self.branches, self.capacity, model.config.num_key_value_heads, 128)
        blank = model.model.norm.weight.detach().new_empty
        self.keys = [blank(shape) for _ in model.model.layers]
        self.values = [blank(shape) for _ in model.model.layers]
        self.positions = torch.tensor(lengths, device=self.device)
        self.token = torch.zeros(1, dtype=torch.int64, device=self.device)
        everywhere = torch.arange(self.capacity, device=self.device)[None]
        self._angles = torch.cat(model.model.rotary_emb(everywhere)).float()
        self._scratch = decode_kernel().attention_scratch(self.keys[0])
        self._logits = blank(0)
        self._held: list[Tensor] = []

    def _check_request(self, config: Module, max_tokens: int) -> None:
        if len(self.prefixes) not in (1, 2):
            raise ValueError("the decoder takes one prefix, or two with guidance")
        if not _is_integer(max_tokens) or max_tokens < 1:
            raise ValueError(f"max_tokens must be a positive integer, not {max_tokens!r}")
        for prefix in self.prefixes:
            if not prefix or not all(_is_integer(t) and 0 <= t < config.vocab_size for t in prefix):
                raise ValueError("a prefix must hold at least one token id, all in the vocabulary")
            if len(prefix) + max_tokens > config.max_position_embeddings:
                raise ValueError(
                    f"a prefix of {len(prefix)} and {max_tokens} new tokens exceed the context of "
                    f"{config.max_position_embeddings}; lower max_tokens"
                )

    @torch.inference_mode()
    def prefill(self) -> Tensor:
        logits = self._read_prefixes()
        if self.capture and self.max_tokens > 1:
            self._record(self._predict, [])
        return logits

    @torch.inference_mode()
    def step(self, token: int | Tensor) -> Tensor:
        if (
            isinstance(token, Tensor)
            and token.is_cuda
            and token.dtype in (torch.int32, torch.int64)
        ):
            self._check_budget()
            self.token.copy_(token.reshape(1))
        else:
            value = token.item() if isinstance(token, Tensor) else token
            if not _is_integer(value) or not 0 <= value < self.model.config.vocab_size:
                raise ValueError(f"step takes one token id of the vocabulary, not {token!r}")
            self._check_budget()
            self.token.fill_(value)
        self._advance(self._predict)
        return self._logits

    def close(self) -> None:
        if self.graph:
            torch.cuda.synchronize(self.device)
        self.graph, self.closed = None, True
        for tensors in (self.keys, self.values, self._held):
            tensors.clear()
        self._angles = self._scratch = self._logits = torch.empty(0)

    def _check_budget(self) -> None:
        if self.closed or not self.ready:
            raise RuntimeError("call prefill before step, and neither after close")
        if self.steps >= self.max_tokens - 1:
            raise ValueError(f"all {self.max_tokens} tokens have been predicted")

    def _read_prefixes(self) -> Tensor:
        if self.closed or self.ready:
            raise RuntimeError("call prefill once, before close")
        logits = []
        for row, prefix in enumerate(self.prefixes):
            tokens = torch.tensor([prefix], device=self.device)
            cache = _PrefillCache(self.keys, self.values, row)
            output = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            logits.append(output.logits[:, -1])
        self.ready = True
        return torch.cat(logits)

    def _hidden(self) -> Tensor:
        """The final hidden state of `token`. Each residual is added by the next projection."""
        backbone, attend = self.model.model, decode_kernel().attend
        x = backbone.embed_tokens(self.token[None]).expand(self.branches, 1, -1)
        angles = self._angles.index_select(1, self.positions).unbind()
        residual = None
        for layer, keys, values in zip(backbone.layers, self.keys, self.values, strict=True):
            qkv, output, gate_up, down = groups(layer)
            attention = layer.self_attn
            gammas = (attention.q_norm.weight.detach(), attention.k_norm.weight.detach())
            cache, eps = (self.positions, keys, values), attention.q_norm.eps
            projected, x = one_launch(x, residual, layer.input_layernorm, qkv)
            attended = attend(
                projected, *gammas, *angles, *cache, attention.num_heads, eps, self._scratch
            )
            residual, _ = one_launch(attended, None, None, output)
            gated, x = one_launch(x, residual, layer.post_attention_layernorm, gate_up, swiglu=True)
            residual, _ = one_launch(gated, None, None, down)
        hidden: Tensor = kernel().rmsnorm(
            x, backbone.norm.weight.detach(), backbone.norm.eps, residual
        )
        return hidden[:, 0]

    def _predict(self) -> None:
        self._logits = heads.full_logits(self.model.lm_head, self._hidden(), self.phase)
        self.positions += 1

    def _advance(self, token_step: Callable[[], None]) -> None:
        if self.graph:
            self.graph.replay()
        else:
            token_step()
        self.steps += 1

    def _record(self, token_step: Callable[[], None], counters: list[Tensor]) -> None:
        """Capture a step. The trial run before it changes `counters`, which are put back."""
        saved = [(tensor, tensor.clone()) for tensor in (self.positions, self.token, *counters)]
        with torch.cuda.device(self.device):
            token_step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                token_step()
        for tensor, value in saved:
            tensor.copy_(value)
        # The graph holds bare pointers, which must outlive a careless move of the model.
        self._held = [
            t.detach() for t in (*self.model.parameters(), *self.model.buffers()) if t.is_cuda
        ]
        self.graph = graph
