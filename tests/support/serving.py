"""What every server is asked, and what its replies must be."""

import ctypes
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from engine_server import mapped_files

COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
OPENING = "Once upon a time, in a small village by the sea,"
REQUESTS = 16
NAMED = ("--served-model-name", "model")


class Replies(NamedTuple):
    greedy: str
    sampled: list[str]
    loaded: set[str]
    compiles: str

    @property
    def for_the_oracle(self):
        return COUNTING, OPENING, *self.sampled


def note_runs(program, log, root=Path("/")):
    """Makes a program list each of its runs in `log`, where `root` is the root."""
    real, log = (
        Path("/", p.relative_to(root)) for p in (program.rename(program.with_suffix(".real")), log)
    )
    write = f'echo "{program.name} $* in $PWD" >> {shlex.quote(str(log))}'
    note = f'case "$*" in --version | -V | --list-gpu-arch) ;; *) {write} ;; esac'
    program.write_text(f'#!/bin/sh\n{note}\nexec {shlex.quote(str(real))} "$@"\n')
    program.chmod(0o755)


def driver_options():
    """bubblewrap's options for what a container runtime lends."""
    ctypes.CDLL("libcuda.so.1")
    mapped = Path("/proc/self/maps").read_text().split()
    folder = next(Path(word).parent for word in mapped if "/libcuda.so" in word)
    libraries = [*folder.glob("libcuda.so*"), *folder.glob("libnvidia-*.so*")]
    words = ["--ro-bind", "/sys", "/sys", "--tmpfs", "/usr/local/nvidia/lib64"]
    for library in libraries:
        words += ["--ro-bind", library, f"/usr/local/nvidia/lib64/{library.name}"]
    for device in Path("/dev").glob("nvidia*"):
        words += ["--dev-bind", device, device]
    if chosen := os.environ.get("CUDA_VISIBLE_DEVICES"):
        words += ["--setenv", "CUDA_VISIBLE_DEVICES", chosen]
    return words


def ask(server, compiles):
    complete = partial(server.post, "/v1/completions", model="model")

    def sample(_):
        fields = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "max_tokens": 24}
        return complete(prompt=OPENING, **fields)["choices"][0]["text"]

    try:
        server.wait_until_ready(900)
        greedy = complete(prompt=COUNTING, temperature=0, max_tokens=24)
        with ThreadPoolExecutor(REQUESTS) as pool:
            texts = list(pool.map(sample, range(REQUESTS)))
        return Replies(
            greedy["choices"][0]["text"], texts, mapped_files(server), compiles.read_text()
        )
    finally:
        print(server.log, compiles.read_text())


def check(replies, expected):
    print(replies.greedy, replies.sampled, expected, sep="\n")
    assert expected["margin"] > 1, "so that rounding to bfloat16 cannot change the reply"
    assert replies.greedy == expected["reply"]
    assert len(set(replies.sampled)) > REQUESTS * 0.75
    # In nats a token. Tokens drawn at random have over 12.
    assert max(expected["surprises"]) < 4
    assert [file for file in replies.loaded if file.endswith("/data/aot/sampling/sampling.so")]
    assert replies.compiles == ""
