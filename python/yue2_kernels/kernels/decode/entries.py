"""The kernels of the token stages: attention, the sampler and the token kernel."""

from pathlib import Path

import torch
from torch import Tensor

__all__ = [
    "attend",
    "attention_scratch",
    "copy_pages",
    "decode_token",
    "round_group",
    "sample",
    "token_scratch",
]

_ops = torch.ops.yue2_decode
if not hasattr(_ops, "attend"):
    torch.ops.load_library(str(Path(__file__).with_name("libdecode.so")))
    for _op, _fake in {
        "attend": lambda qkv, *rest: qkv.new_empty((qkv.shape[0], 1, rest[7] * 128)),
        "copy_pages": lambda *_: None,
        "decode_token": lambda x, *_: torch.empty_like(x),
        "round_group": lambda x, *_: (torch.empty_like(x, dtype=torch.int8), torch.empty_like(x)),
        "sample": lambda *_: None,
    }.items():
        torch.library.register_fake(f"yue2_decode::{_op}", _fake)


def attention_scratch(keys: Tensor) -> Tensor:
    """Allocate working memory for `attend`, which calls on one stream can share."""
    size = (keys.shape[0], keys.shape[2], _ops.attention_scratch_floats())
    return keys.new_zeros(size, dtype=torch.float32)


def attend(
    qkv: Tensor,
    q_gamma: Tensor,
    k_gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    num_heads: int,
    eps: float,
    scratch: Tensor,
) -> Tensor:
    """Do what `qkv_decode` does, then attend over each row's cache up to its position."""
    cache = (positions, keys, values)
    return _ops.attend(qkv, q_gamma, k_gamma, cos, sin, *cache, num_heads, eps, scratch)


def token_scratch(device: torch.device | str) -> Tensor:
    """Allocate working memory for `decode_token`, for one stream and one number of rows."""
    return torch.zeros(_ops.token_scratch_words(), dtype=torch.int32, device=device)


def decode_token(
    x: Tensor,
    positions: Tensor,
    angles: Tensor,
    tiles: Tensor,
    gammas: Tensor,
    cache: Tensor,
    eps: float,
    scratch: Tensor,
    max_blocks: int = 128,
) -> Tensor:
    """Take each row's embedding through every layer, and store its keys and values.

    kernels/token.h gives the shapes. A row whose position is outside the cache stores nothing.
    If a block gives up waiting for the others, `scratch[0]` is set and the result is NaN.
    """
    return _ops.decode_token(x, positions, angles, tiles, gammas, cache, eps, scratch, max_blocks)


def copy_pages(pages: Tensor, keys: Tensor, values: Tensor, write: bool) -> None:
    """Copy BF16 [positions, 8, 128] into one row and layer of that cache, or out of it."""
    _ops.copy_pages(pages, keys, values, write)


def round_group(values: Tensor, steps: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
    """Round FP32 rows of 128 to 4 bits with error feedback, and return the codes and the errors.

    kernels/rounding.h describes the arguments.
    """
    return _ops.round_group(values, steps, feedback)


def sample(
    logits: Tensor,
    step: Tensor,
    history: Tensor,
    token: Tensor,
    *,
    first_token: int,
    end_index: int,
    end_token: int,
    guidance: float,
    temperature: float,
    top_k: int,
    top_p: float,
    penalty: float,
    window: int,
    min_tokens: int,
    legacy: bool,
    seed: int,
) -> None:
    """Draw from one phase's logits into `token` and `history[step]`, and advance `step`.

    A second row of logits is the unconditional one. Index i is token `first_token + i`, except
    that `end_index` is `end_token`. If no logit is finite, the history gets -1.
    """
    tokens = (first_token, end_index, end_token)
    rules = (guidance, temperature, top_k, top_p, penalty, window, min_tokens, legacy, seed)
    _ops.sample(logits, *tokens, *rules, step, history, token)
