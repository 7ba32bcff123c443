"""The real stack and real Bazel clients. These need the network once, and ten minutes."""

from contextlib import ExitStack
from itertools import count

import pytest
from support.executor import Client, Executor


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(tmp_path, cleanup):
    # Characters that the supervisor, YAML and a database's address each take for their own.
    folder = tmp_path / "an executor; 100% #1"
    return lambda *options: cleanup.enter_context(Executor(folder, *options))


@pytest.fixture
def client(tmp_path, cleanup):
    numbers = count()

    def make(build):
        made = Client(tmp_path / f"client{next(numbers)}", build)
        cleanup.callback(made.run, "clean", "--expunge")
        return made

    return make
