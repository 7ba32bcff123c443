"""A bundle serves a real model with default settings, on a machine with no CUDA toolkit."""

import shlex
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from engine_server import serving, without_toolkit
from support.runfiles import runfile

COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
OPENING = "Once upon a time, in a small village by the sea,"
REQUESTS = 16


@pytest.fixture(scope="module")
def compiles(installed):
    """A file that lists each run of the environment's nvcc and ninja, the only ones in sight."""
    log = installed.environment.folder / "compiles"
    site, scripts = installed.environment.site, installed.environment.folder / "bin"
    for program in (scripts / "ninja", site / "nvidia/cu13/bin/nvcc"):
        real = program.rename(program.with_suffix(".real"))
        write = f'echo "{program.name} $* in $PWD" >> {shlex.quote(str(log))}'
        note = f'case "$*" in --version | -V | --list-gpu-arch) ;; *) {write} ;; esac'
        program.write_text(f'#!/bin/sh\n{note}\nexec {shlex.quote(str(real))} "$@"\n')
        program.chmod(0o755)
    log.touch()
    return log


def test_the_server_answers_and_compiles_nothing(installed, compiles):
    model = runfile("MODEL").parent
    hidden = without_toolkit(runfile("BWRAP"))
    # The engines put sockets there, and Bazel's folder has too long a path for one.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,
        serving(
            installed.environment, model, installed.variables | {"TMPDIR": short}, hidden
        ) as server,
    ):

        def sample(_):
            fields = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "max_tokens": 24}
            return server.post("/v1/completions", prompt=OPENING, **fields)["choices"][0]["text"]

        try:
            server.first_token()
            greedy = server.post("/v1/completions", prompt=COUNTING, temperature=0, max_tokens=24)
            with ThreadPoolExecutor(REQUESTS) as pool:
                texts = list(pool.map(sample, range(REQUESTS)))
            loaded = {Path(file).parts[-4:] for file in server.mapped_files()}
        finally:
            print(server.log, compiles.read_text())
    expected = installed.probe("oracle", model, COUNTING, OPENING, *texts)
    print(greedy["choices"][0]["text"], texts, expected, sep="\n")

    assert expected["margin"] > 1, "so that rounding to bfloat16 cannot change the reply"
    assert greedy["choices"][0]["text"] == expected["reply"]
    assert len(set(texts)) > REQUESTS * 0.75
    # In nats a token. Tokens drawn at random have over 12.
    assert max(expected["surprises"]) < 4
    assert ("data", "aot", "sampling", "sampling.so") in loaded
    assert compiles.read_text() == ""


def test_the_locked_nvcc_builds_any_other_module(installed, compiles):
    hidden = without_toolkit(runfile("BWRAP"))
    packed, expected = installed.probe("packbits", installed.environment.engine, before=hidden)
    assert packed == expected
    assert {line.split()[0] for line in compiles.read_text().splitlines()} >= {"ninja", "nvcc"}
    compiles.write_text("")
