"""A three-minute song on public YuE2's pipeline with full-size random weights, in each mode.

A song of 30 seconds comes first. It warms up, and its latents and waveform are compared with
what the stock pipeline makes of the same tokens. So the timed song has lengths that no library
has seen, as a user's would. Stock's moves between CPU and GPU are left out of its time; ours count.
"""

import argparse
import copy
import gc
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import yue2_model
from torch import Tensor
from yue2_error import divergence

import yue2_kernels
from yue2_kernels.vocabulary import CODEC_OFFSET, CODEC_SIZE, SEMANTIC

_SHORT, _LONG = yue2_model.song(250, 750), yue2_model.song(1500, 4500)
# The smallest first, so that its process has run nothing else.
_MODES = ("w4a8_small", "w4a8", "w4a8_fp8", "exact", "fast", "lowmem", "turbo")
_FORCED = 512
_TOKENS = CODEC_OFFSET + torch.randint(CODEC_SIZE, (64 + _FORCED,), generator=torch.manual_seed(0))


class Run(NamedTuple):
    stages: list[float]  # ABC, semantic, NAR, VAE and the whole, in seconds.
    gigabytes: float
    short: Any
    logits: Tensor


def _write(folder: Path) -> None:
    yue2_model.write_files(folder, yue2_model.random_model("cuda"), yue2_model.random_vae())


def _stages(song: Any) -> list[float]:
    timing = song.timing
    tokens = [timing[phase]["seconds"] for phase in ("abc", "semantic")]
    return [*tokens, *(timing[f"{stage}_seconds"] for stage in ("nar", "vae", "e2e"))]


def _process_gigabytes() -> float:
    """The most that torch has held, and all else on the GPU: the context, kernels and graphs."""
    free, total = torch.cuda.mem_get_info()
    return (torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()) / 1e9


def _fresh(pipe: Any) -> None:
    pipe.close()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _forced_logits(model: Any) -> Tensor:
    prefix, forced = _TOKENS[: 1 - _FORCED].tolist(), _TOKENS[1 - _FORCED :].tolist()
    decoder = yue2_kernels.GraphDecoder(model, [prefix], _FORCED, phase="semantic")
    logits = [decoder.prefill().cpu(), *(decoder.step(token).cpu() for token in forced)]
    decoder.close()
    return SEMANTIC.select(torch.cat(logits))


def _run_ours(pipe: Any, mode: str, scratch: Path) -> Run:
    _fresh(pipe)
    start = _timed(lambda: yue2_kernels.accelerate(pipe, mode))
    short, long = pipe(**_SHORT), pipe(**_LONG)
    run = Run(_stages(long), _process_gigabytes(), short, _forced_logits(pipe._load_model()))
    prefill = sum(long.timing[phase]["prefill_seconds"] for phase in ("abc", "semantic"))
    print(
        f"{mode}: starts in {start:.1f} s; a song takes {run.stages[-1]:.2f} s, "
        f"of which prefill and capture take {prefill:.2f}"
    )
    if mode in ("w4a8", "w4a8_small"):
        songs = yue2_kernels.generate_songs(pipe, [_LONG | {"seed": seed} for seed in range(4)])
        alone, four = sum(run.stages[:2]), sum(_stages(songs[0])[:2])
        print(
            f"  four songs: tokens in {four:.2f} s, {four / alone:.2f} times one's; "
            f"all in {_stages(songs[-1])[-1]:.1f} s and {_process_gigabytes():.1f} GB"
        )
    if mode == "w4a8_small":
        yue2_kernels.save_quantized(pipe, saved := scratch / "saved.safetensors")
        _fresh(pipe)
        start = _timed(lambda: yue2_kernels.accelerate(pipe, mode, saved=saved))
        print(
            f"  from a saved file of {saved.stat().st_size / 1e9:.1f} GB: starts in {start:.1f} s"
        )
    return run


def _run_stock(pipe: Any) -> Run:
    _fresh(pipe)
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
    gigabytes = _process_gigabytes()
    logits = pipe._load_model()(_TOKENS[None].to(model.device), logits_to_keep=_FORCED).logits[0]
    return Run([*stages, whole - sum(moves)], gigabytes, short, SEMANTIC.select(logits.cpu()))


def _relative(found: Any, expected: Any) -> str:
    return f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.2%}"


def _report(stock_pipe: Any, runs: dict[str, Run]) -> None:
    stock = runs["stock"]
    latents = {mode: stock_pipe.synthesize(run.short.semantic) for mode, run in runs.items()}
    print("| Mode | ABC | Semantic | NAR | VAE | Song | Gain | GB | KL | Top-1 | Latents | Wave |")
    for mode, run in runs.items():
        mean, agreement = divergence(stock.logits, run.logits)
        cells = [
            *(f"{seconds:.2f}" for seconds in run.stages),
            f"{stock.stages[-1] / run.stages[-1]:.2f}",
            f"{run.gigabytes:.2f}",
            f"{mean:.4f} | {agreement:.1%}",
            _relative(run.short.latents, latents[mode]),
            _relative(run.short.audio, stock_pipe.decode(latents[mode])),
        ]
        print(f"| {mode} | {' | '.join(cells)} |")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=_MODES)
    modes = parser.parse_args().modes
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_write, (folder,))
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        stock = yue2_model.pipeline(folder)
        pipe = copy.copy(stock)
        runs = {mode: _run_ours(pipe, mode, folder) for mode in modes}
        pipe.close()
        _report(stock, {"stock": _run_stock(stock)} | runs)


if __name__ == "__main__":
    main()
