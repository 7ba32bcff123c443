"""Times a three-minute song on public YuE2's pipeline with full-size random weights, in each mode.

A song of 30 seconds comes first. It warms up, and its latents and waveform are compared with
what the stock pipeline makes of the same tokens. So the timed song has lengths that no library
has seen, as a user's would. Stock's moves between CPU and GPU are left out of its time; ours count.
"""

import argparse
import copy
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import yue2_model
from torch import Tensor
from yue2.cuda_graph import GraphAR
from yue2.modeling_yue2 import StaticKVCache
from yue2_error import divergence

import yue2_kernels
from yue2_kernels.vocabulary import CODEC_OFFSET, CODEC_SIZE, SEMANTIC

_SHORT, _LONG = yue2_model.song(250, 750), yue2_model.song(1500, 4500)
# The small ones first, so that the process holds little of what other modes loaded.
_MODES = sorted(yue2_kernels.MODES.keys() - {"off"}, key=lambda name: ("small" not in name, name))
_BATCHED = ("bf16", "w4a8_fp8", "w4a8_small")
_FORCED = 512
_TOKENS = CODEC_OFFSET + torch.randint(CODEC_SIZE, (63 + _FORCED,), generator=torch.manual_seed(0))
_PREFIX, _REST = _TOKENS[:64].tolist(), _TOKENS[64:].tolist()


class Run(NamedTuple):
    """What one mode made."""

    stages: list[float]  # ABC, semantic, NAR, VAE and the whole, in seconds.
    gigabytes: float
    short: Any
    logits: Tensor


def _stages(song: Any) -> list[float]:
    timing = song.timing
    tokens = [timing[phase]["seconds"] for phase in ("abc", "semantic")]
    return [*tokens, *(timing[f"{stage}_seconds"] for stage in ("nar", "vae", "e2e"))]


def _peak_gigabytes() -> float:
    """Return the most that torch held since the last call, plus the context and the graphs."""
    free, total = torch.cuda.mem_get_info()
    peak = torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    return peak / 1e9


def _close(pipe: Any) -> None:
    pipe.close()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _stepped_logits(decoder: Any) -> Tensor:
    logits = [decoder.prefill().cpu(), *(decoder.step(token).cpu() for token in _REST)]
    decoder.close()
    return SEMANTIC.select(torch.cat(logits))


def _eager_logits(model: Any) -> Tensor:
    """Step as stock's `torch-eager` back end does."""
    cache = StaticKVCache(28, 1, 8, len(_TOKENS), 128, model.dtype, model.device)
    steps = (torch.tensor([ids]).cuda() for ids in (_PREFIX, *([token] for token in _REST)))
    logits = [model(ids, past_key_values=cache, logits_to_keep=1).logits[0] for ids in steps]
    return SEMANTIC.select(torch.cat(logits).cpu())


def _run_ours(pipe: Any, mode: str) -> Run:
    start, converting = _timed(lambda: yue2_kernels.accelerate(pipe, mode)), _peak_gigabytes()
    short, long = pipe(**_SHORT), pipe(**_LONG)
    gigabytes = _peak_gigabytes()
    decoder = yue2_kernels.GraphDecoder(pipe._load_model(), [_PREFIX], _FORCED, phase="semantic")
    run = Run(_stages(long), gigabytes, short, _stepped_logits(decoder))
    prefill = sum(long.timing[phase]["prefill_seconds"] for phase in ("abc", "semantic"))
    print(
        f"{mode}: converts in {start:.1f} s and {converting:.2f} GB; a song takes "
        f"{run.stages[-1]:.2f} s, of which prefill and capture take {prefill:.2f}"
    )
    if mode in _BATCHED:
        songs = yue2_kernels.generate_songs(pipe, [_LONG | {"seed": seed} for seed in range(4)])
        alone, four = sum(run.stages[:2]), sum(_stages(songs[0])[:2])
        print(
            f"  four songs: tokens in {four:.2f} s, {four / alone:.2f} times one's; "
            f"all in {_stages(songs[-1])[-1]:.1f} s and {_peak_gigabytes():.1f} GB"
        )
    return run


def _run_stock(pipe: Any) -> Run:
    short, model = pipe(**_SHORT), pipe._load_model()
    moves, move = [], torch.nn.Module.to

    def timed_move(module: torch.nn.Module, *args: Any) -> torch.nn.Module:
        moves.append(_timed(lambda: move(module, *args)))
        return module

    with mock.patch.object(torch.nn.Module, "to", timed_move):
        *stages, whole = _stages(pipe(**_LONG))
    # The VAE stage has the last three: the model's, and the VAE's there and back.
    stages[-1] -= sum(moves[-3:])
    print(f"stock: {sum(moves):.1f} s of moves are left out")
    gigabytes, model = _peak_gigabytes(), pipe._load_model()
    logits = _stepped_logits(GraphAR(model, [_PREFIX], _FORCED))
    return Run([*stages, whole - sum(moves)], gigabytes, short, logits)


def _relative(found: Any, expected: Any) -> str:
    return f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.2%}"


def _report_rounding(pipe: Any, stock: Run, ours: Run, stock_latents: Any) -> None:
    """Compare `bf16`'s distance from stock with what rounding alone moves stock by."""
    eager = _eager_logits(pipe._load_model())
    print(f"stock's eager back end against its graph: KL {divergence(stock.logits, eager)[0]:.5f}")
    exact = pipe._load_model().float()(_TOKENS[None].cuda(), logits_to_keep=_FORCED).logits[0]
    latents = pipe.synthesize(ours.short.semantic)
    _close(pipe)
    audio = pipe.decode(latents)
    for name, run, made in (("stock", stock, stock_latents), ("bf16", ours, ours.short.latents)):
        mean, _ = divergence(SEMANTIC.select(exact.cpu()), run.logits)
        errors = _relative(made, latents), _relative(pipe.decode(made), audio)
        print(f"{name} against FP32: KL {mean:.5f}, latents {errors[0]}, waveform {errors[1]}")


def _report(pipe: Any, runs: dict[str, Run]) -> None:
    stock = runs["stock"]
    latents = {mode: pipe.synthesize(run.short.semantic) for mode, run in runs.items()}
    if "bf16" in runs:
        _report_rounding(pipe, stock, runs["bf16"], latents["bf16"])
    print("| Mode | ABC | Semantic | NAR | VAE | Song | Gain | GB | KL | Top-1 | Latents | Wave |")
    for mode, run in runs.items():
        mean, agreement = divergence(stock.logits, run.logits)
        cells = [
            *(f"{seconds:.2f}" for seconds in run.stages),
            f"{stock.stages[-1] / run.stages[-1]:.2f}",
            f"{run.gigabytes:.2f}",
            f"{mean:.5f} | {agreement:.1%}",
            _relative(run.short.latents, latents[mode]),
            _relative(run.short.audio, pipe.decode(latents[mode])),
        ]
        print(f"| {mode} | {' | '.join(cells)} |")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the random model is, or gets written")
    parser.add_argument("modes", nargs="*", default=_MODES)
    options = parser.parse_args()
    yue2_model.provide(options.folder)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    stock, runs = yue2_model.pipeline(options.folder), {}
    for mode in options.modes:
        runs[mode] = _run_ours(pipe := copy.copy(stock), mode)
        _close(pipe)
    _report(stock, {"stock": _run_stock(stock)} | runs)


if __name__ == "__main__":
    main()
