"""Times a new process from its start to a finished three-minute song, stock and in some modes.

The files are in the page cache. Stock's moves between CPU and GPU are reported apart.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import yue2_model

_PROGRAM = """
import time, torch
{make_pipeline}
print(time.time())
moves, move = [], torch.nn.Module.to
def timed_move(module, *arguments, **options):
    start = time.time()
    move(module, *arguments, **options)
    torch.cuda.synchronize()
    moves.append(time.time() - start)
    return module
torch.nn.Module.to = timed_move
pipe(**{song})
print(time.time(), sum(moves))
"""
_STOCK = "import yue2; pipe = yue2.YuE2Pipeline({folders}, progress=False)"
_OURS = """import yue2_kernels
with yue2_kernels.quick_start():
    {stock}
yue2_kernels.accelerate(pipe, {mode!r}, saved={saved!r})
"""


def _first_song(name: str, make_pipeline: str, afterwards: str = "") -> None:
    program = _PROGRAM.format(make_pipeline=make_pipeline, song=yue2_model.song(1500, 4500))
    start = time.time()
    output = subprocess.check_output([sys.executable, "-c", program + afterwards], text=True)
    ready, done, moves = map(float, output.split())
    print(f"| {name} | {ready - start:.1f} | {done - start:.1f} | {moves:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the random model is, or gets written")
    parser.add_argument("modes", nargs="*", default=["stock", "bf16", "w4a8_fp8"])
    options = parser.parse_args()
    yue2_model.provide(options.folder)
    stock = _STOCK.format(folders=f"*{[str(options.folder / name) for name in ('model', 'vae')]}")
    print("| Mode | Ready, s | Song finished, s | Of which moves |")
    for mode in options.modes:
        if mode == "stock":
            _first_song(mode, stock)
            continue
        saved = str(options.folder / f"{mode}.safetensors")
        save = "" if "bf16" in mode else f"yue2_kernels.save_quantized(pipe, {saved!r})"
        _first_song(mode, _OURS.format(stock=stock, mode=mode, saved=None), save)
        if save:
            _first_song(f"{mode}, saved", _OURS.format(stock=stock, mode=mode, saved=saved))


if __name__ == "__main__":
    main()
