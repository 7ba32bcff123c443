"""NVIDIA's compute-sanitizer finds no fault in the kernels of the tiled modes."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from support.yue2 import RMS_EPS, randn

from yue2_kernels import acoustic_kernel, decode_kernel
from yue2_kernels.formats import tiles
from yue2_kernels.formats.kv_cache import PagedCache


def launch_each_kernel():
    decode, acoustic, device = decode_kernel(), acoustic_kernel(), torch.device("cuda")
    for name, int8, rows in [("bf16", False, 1), ("int8", True, 5), ("w4a8", False, 2)]:
        cache = PagedCache(1, rows, 128, device, int8)
        cache.write(0, 0, *randn(2, 99, 8, 128))
        out = decode.decode_token(
            randn(rows, 2048),
            99 - torch.arange(rows, device=device),
            torch.rand(2, 128, 64, device=device),
            tiles.pack(name, randn(16, 2048) / 64).repeat(1536, 1),
            randn(4352),
            cache.pages,
            RMS_EPS,
            decode.token_scratch(device),
        )
        cache.read(0, 0, *randn(2, 100, 8, 128))
        assert out.isfinite().all()
    key_tiles, _ = acoustic.empty_key_tiles([900], device)
    acoustic.pack_key_tiles(*randn(2, 900, 8, 128), key_tiles)
    assert acoustic.attend_fp8(randn(100, 16, 128), key_tiles).isfinite().all()
    for dtype in (torch.int8, torch.float8_e4m3fn):
        acoustic.widen_rows(randn(5, 2056).to(dtype), randn(5).float())
    acoustic.quantize_fp8(randn(5, 12288), swiglu=True)
    acoustic.snake(randn(33, 12).float(), randn(12).float(), None, *randn(2, 12).float())
    decode.round_group(randn(9, 128).float(), randn(9).float().abs(), torch.eye(128).cuda())
    torch.cuda.synchronize()
    print("launched")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_a_tool_finds_nothing(tool):
    program = shutil.which("compute-sanitizer", path=os.environ["PATH"] + ":/usr/local/cuda/bin")
    assert program, "This test needs the CUDA toolkit's compute-sanitizer."
    # initcheck must also see torch's kernels, which write our inputs.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=yue2"]
    script = [sys.executable, __file__, str(torch.cuda.current_device())]
    done = subprocess.run(
        [program, "--tool", tool, "--error-exitcode", "9", *only_ours, *script],
        # With torch's allocator, an access past a tensor's end would stay inside one allocation.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[:5000] + done.stderr
    assert "launched" in done.stdout
    assert " 0 errors" in done.stdout or "(0 errors, 0 warnings)" in done.stdout


if __name__ == "__main__":
    torch.cuda.set_device(int(sys.argv[1]))
    launch_each_kernel()
