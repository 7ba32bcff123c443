"""Estimates a song's GPU memory, so that a card that is too small is refused before any work."""

import functools
from collections.abc import Sequence, Set
from typing import NamedTuple

import torch

from yue2_kernels.interfaces import Config, Pipeline
from yue2_kernels.pipeline import modes, vae_stage
from yue2_kernels.pipeline.calibration import ABC_TOKENS, SEMANTIC_TOKENS, SONGS
from yue2_kernels.pipeline.conversion import wanted_format
from yue2_kernels.pipeline.staging import OWN_NAR

_LAYER_WEIGHTS = (4096 + 2048 + 12288 + 6144) * 2048
_BF16_POSITION, _INT8_POSITION = 2 * 8 * 128 * 2, 2 * 8 * (128 + 4)
_VAE_WEIGHTS, _DEQUANTIZED_LAYER = 270e6, 200e6
# What a stage holds beside weights and caches, with what torch's allocator cannot reuse. These
# are bytes for a token of a prefix, a frame of the NAR stage, and a frame of a VAE tile.
_PREFILL_TOKEN, _NAR_FRAME, _VAE_FRAME = 80e3, 100e3, 3.5e6
_SONG_FRAME = 3 * 1920 * 2 * 4
_SLACK = 300e6
# What quantizing holds beside the tiles: both forms of the head, or the matrices of calibration.
_QUANTIZING = 1.55e9
# The tokens of a style and of the lyrics of a long song.
_USUAL_PROMPT = 1000
# The bytes of an autoregressive weight, with its share of the scales. 4-bit formats take 0.52.
_WEIGHT_BYTES = {"bf16": 2, "int8": 1.04}


class Demand(NamedTuple):
    """The most that a call can ask for: rows of the batch, and lengths in tokens and frames."""

    rows: int
    prefix: int
    tokens: int
    frames: int
    converts: bool = False  # Whether the model must first be converted.


SHORTEST = Demand(rows=1, prefix=256, tokens=256, frames=256)
_CALIBRATION = Demand(SONGS, prefix=64 + ABC_TOKENS, tokens=SEMANTIC_TOKENS, frames=0)


def needed(config: Config, flags: Set[str], core_frames: int, demand: Demand) -> float:
    """Estimate the peak bytes of a call in a mode with these flags."""
    layers, table = config.num_hidden_layers, config.vocab_size * config.hidden_size
    layer_weights = layers * _LAYER_WEIGHTS * _WEIGHT_BYTES.get(held := wanted_format(flags), 0.52)
    if demand.converts and held in ("int8", "w4a8"):
        sampling = needed(config, modes.MODES["int8_small"], core_frames, _CALIBRATION)
        songs = needed(config, flags, core_frames, demand._replace(converts=False))
        return max(sampling * (held == "w4a8"), layer_weights + _QUANTIZING, songs)
    head = 0.5 if "w4_heads" in flags else 1 if "int8_heads" in flags else 2
    token_weights = layer_weights + table * (head + 2 - ("int8_embed" in flags))
    nar_weights = layers * _LAYER_WEIGHTS * (1 if flags & {"nar_fp8", "nar_int8"} else 2)
    nar_weights += getattr(config, "max_latent_frames", 0) * config.hidden_size * 2
    context = demand.prefix + demand.tokens
    position = _INT8_POSITION if "int8_kv" in flags else _BF16_POSITION
    cache = demand.rows * context * layers * position
    handed = cache if "kv_handoff" in flags else 0

    frames = min(demand.frames, (config.max_position_embeddings - demand.prefix) // 2)
    runs = 1 if "lazy_handoff" in flags else layers
    known = context + frames if flags & OWN_NAR else context
    tokens = cache + demand.prefix * _PREFILL_TOKEN + _DEQUANTIZED_LAYER * (held != "w4a4")
    nar = handed + runs * known * _BF16_POSITION + frames * _NAR_FRAME if frames else 0
    audio = _VAE_WEIGHTS + (core_frames + 32) * _VAE_FRAME + demand.frames * _SONG_FRAME
    audio = audio + handed * (demand.rows > 1) if frames else 0
    if "staged" in flags:
        return max(token_weights + tokens, nar_weights + nar, audio) + _SLACK
    weights = token_weights + nar_weights
    kept = _VAE_WEIGHTS * ("vae_fused" in flags)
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


def _needed_by(pipe: Pipeline, config: Config, mode: str, demand: Demand) -> float:
    flags = modes.wanted_flags(pipe, mode)
    by_mode = (int(f.partition("=")[2]) for f in flags if f.startswith("vae_core="))
    own = getattr(pipe, "vae_core_frames", 1024)
    core_frames = own if vae_stage.core_frames_chosen(pipe) else next(by_mode, own)
    return needed(config, flags, core_frames, demand)


def first_that_fits(pipe: Pipeline, config: Config, names: Sequence[str]) -> str:
    """Return the first mode that fits a song at the pipeline's limits, or else the smallest one."""
    limits, room = pipe.generation_config, available(pipe)
    tokens = limits.semantic.max_tokens
    demand = Demand(1, _USUAL_PROMPT + limits.abc.max_tokens, tokens, tokens)
    return min(names, key=lambda name: max(_needed_by(pipe, config, name, demand), room))


def check(pipe: Pipeline, config: Config, mode: str, demand: Demand) -> None:
    """Refuse a demand that does not fit the card in this mode, and say what would fit."""
    room, need = available(pipe), functools.partial(_needed_by, pipe, config, demand=demand)
    if need(mode) <= room:
        return
    fitting = [f"{key!r} ({need(key) / 1e9:.1f} GB)" for key in modes.MODES if need(key) <= room]
    ways = [f"use one of the modes {', '.join(fitting)}"] if fitting else []
    if is_song := demand.tokens > SHORTEST.tokens:
        ways.append("lower max_tokens" + " or make fewer songs at once" * (demand.rows > 2))
    budget = getattr(pipe, "memory_budget_gib", None)
    if budget and budget * 2**30 < torch.cuda.mem_get_info(pipe.device)[1]:
        ways.append(f"raise memory_budget_gib from {budget:g}")
    length = f" for up to {demand.prefix + demand.tokens} tokens" if is_song else ""
    raise ValueError(
        f"mode {mode!r} needs {need(mode) / 1e9:.1f} GB of GPU memory{length}, and this pipeline "
        f"can have {room / 1e9:.1f}; {', or '.join(ways) or 'free some, or use a larger card'}"
    )
