"""A bundle serves a real model with default settings, on a machine with no CUDA toolkit."""

import tempfile

import pytest
from engine_server import without_toolkit
from support.runfiles import runfile
from support.serving import NAMED, ask, check, note_runs

from enginekiln.serving.launch import launched


@pytest.fixture(scope="module")
def compiles(installed):
    """A file that lists each run of the environment's nvcc and ninja, the only ones in sight."""
    log = installed.environment.folder / "compiles"
    site, scripts = installed.environment.site, installed.environment.folder / "bin"
    for program in (scripts / "ninja", site / "nvidia/cu13/bin/nvcc"):
        note_runs(program, log)
    log.touch()
    return log


def test_the_server_answers_and_compiles_nothing(installed, compiles):
    model = runfile("MODEL").parent
    hidden = without_toolkit(runfile("BWRAP"))
    environment = installed.environment
    arguments = environment.engine.server.arguments_for(str(model), NAMED)
    # The engines put sockets there, and Bazel's folder has too long a path for one.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,
        launched(environment, arguments, installed.variables | {"TMPDIR": short}, hidden) as server,
    ):
        replies = ask(server, compiles)
    check(replies, installed.probe("oracle", model, *replies.for_the_oracle))


def test_the_locked_nvcc_builds_any_other_module(installed, compiles):
    hidden = without_toolkit(runfile("BWRAP"))
    packed, expected = installed.probe("packbits", installed.environment.engine.name, before=hidden)
    assert packed == expected
    assert {line.split()[0] for line in compiles.read_text().splitlines()} >= {"ninja", "nvcc"}
    compiles.write_text("")
