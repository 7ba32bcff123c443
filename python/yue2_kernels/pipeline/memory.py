"""Estimates a song's GPU memory, so that a card that is too small is refused before any work."""

from collections.abc import Set
from typing import NamedTuple

import torch

from yue2_kernels.interfaces import Config, Pipeline
from yue2_kernels.pipeline import modes, vae_stage
from yue2_kernels.pipeline.staging import OWN_NAR

_LAYER_WEIGHTS = (4096 + 2048 + 12288 + 6144) * 2048
_BF16_POSITION, _INT8_POSITION = 2 * 8 * 128 * 2, 2 * 8 * (128 + 4)
_VAE_WEIGHTS, _DEQUANTIZED_LAYER = 270e6, 200e6
# What a stage holds beside weights and caches, with what torch's allocator cannot reuse. These
# are bytes for a token of a prefix, a frame of the NAR stage, and a frame of a VAE tile.
_PREFILL_TOKEN, _NAR_FRAME, _VAE_FRAME = 80e3, 100e3, 3.5e6
_SONG_FRAME = 3 * 1920 * 2 * 4
_SLACK = 300e6
# The order in which an error offers them: the fastest first.
_OFFERED = ("w4a8", "w4a8_small")


class Demand(NamedTuple):
    """The most that a call can ask for: rows of the batch, and lengths in tokens and frames."""

    rows: int
    prefix: int
    tokens: int
    frames: int


SHORTEST = Demand(rows=1, prefix=256, tokens=256, frames=256)


def needed(config: Config, flags: Set[str], core_frames: int, demand: Demand) -> float:
    """Estimate the peak bytes of a call in a mode with these flags."""
    layers, table = config.num_hidden_layers, config.vocab_size * config.hidden_size
    head = 0.5 if "w4_heads" in flags else 1 if "int8_heads" in flags else 2
    token_weights = layers * _LAYER_WEIGHTS * 0.52 + table * (head + 2 - ("int8_embed" in flags))
    nar_weights = layers * _LAYER_WEIGHTS * (1 if flags & {"nar_fp8", "nar_int8"} else 2)
    nar_weights += getattr(config, "max_latent_frames", 0) * config.hidden_size * 2
    context = demand.prefix + demand.tokens
    position = _INT8_POSITION if "int8_kv" in flags else _BF16_POSITION
    cache = demand.rows * context * layers * position
    handed = cache if "kv_handoff" in flags else 0

    frames = min(demand.frames, (config.max_position_embeddings - demand.prefix) // 2)
    runs = 1 if "lazy_handoff" in flags else layers
    known = context + frames if flags & OWN_NAR else context
    tokens = cache + demand.prefix * _PREFILL_TOKEN + _DEQUANTIZED_LAYER * ("w4a8" in flags)
    nar = handed + runs * known * _BF16_POSITION + frames * _NAR_FRAME if frames else 0
    audio = _VAE_WEIGHTS + (core_frames + 32) * _VAE_FRAME + demand.frames * _SONG_FRAME
    audio = audio + handed * (demand.rows > 1) if frames else 0
    if "staged" in flags:
        return max(token_weights + tokens, nar_weights + nar, audio) + _SLACK
    weights = token_weights + nar_weights
    kept = _VAE_WEIGHTS * ("vae_tf32" in flags)
    return max(weights + kept + max(tokens, nar), weights * ("resident" in flags) + audio) + _SLACK


def available(pipe: Pipeline) -> float:
    """Return the bytes that the pipeline may allocate, within YuE2's limit on the process."""
    free, total = torch.cuda.mem_get_info(pipe.device)
    limit = total * torch.cuda.get_per_process_memory_fraction(pipe.device)
    model = getattr(pipe, "_model", None)
    tensors = (*model.parameters(), *model.buffers()) if model else ()
    ours = sum(t.nbytes for t in tensors if t.is_cuda) + _VAE_WEIGHTS
    others = max(torch.cuda.memory_allocated(pipe.device) - ours, 0)
    return max(min(free + torch.cuda.memory_reserved(pipe.device), limit) - others, 0)


def check(pipe: Pipeline, config: Config, mode: str, demand: Demand) -> None:
    """Refuse a demand that does not fit the card in this mode, and say what would fit."""

    def need(name: str) -> float:
        flags = modes.wanted_flags(pipe, name)
        by_mode = (int(f.partition("=")[2]) for f in flags if f.startswith("vae_core="))
        own = getattr(pipe, "vae_core_frames", 1024)
        core_frames = own if vae_stage.core_frames_chosen(pipe) else next(by_mode, own)
        return needed(config, flags, core_frames, demand)

    room = available(pipe)
    if need(mode) <= room:
        return
    fitting = next((name for name in _OFFERED if need(name) <= room), None)
    ways = [f"use mode {fitting!r}, which needs {need(fitting) / 1e9:.1f} GB"] if fitting else []
    if demand != SHORTEST:
        ways.append("lower max_tokens" + " or make fewer songs at once" * (demand.rows > 2))
    budget = getattr(pipe, "memory_budget_gib", None)
    if budget and budget * 2**30 < torch.cuda.mem_get_info(pipe.device)[1]:
        ways.append(f"raise memory_budget_gib from {budget:g}")
    length = "" if demand == SHORTEST else f" for up to {demand.prefix + demand.tokens} tokens"
    raise ValueError(
        f"mode {mode!r} needs {need(mode) / 1e9:.1f} GB of GPU memory{length}, and this pipeline "
        f"can have {room / 1e9:.1f}; {', or '.join(ways) or 'free some, or use a larger card'}"
    )
