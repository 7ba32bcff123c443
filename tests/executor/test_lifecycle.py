"""Tests that an executor recovers from a killed start or stop, and what its commands report."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from support.executor import Executor
from support.interface import json_keys


@pytest.fixture
def executor(tmp_path, cleanup):
    made = Executor(tmp_path / "executor")
    cleanup.callback(made.__exit__)
    return made


def kill_when(executor, words, pattern):
    with subprocess.Popen(executor.command(*words), stdout=subprocess.DEVNULL) as process:
        while not any(executor.folder.glob(pattern)):
            assert process.poll() is None, f"it ended before there was a {pattern}"
            time.sleep(0.005)
        sockets = (executor.folder / "run/sockets").readlink()
        process.kill()
    return sockets


def leftovers(executor):
    kept = {".run.lock", "logs", "postgres", "redis", "settings.json", "store", "worker"}
    return {path.name for path in executor.folder.iterdir()} - kept


@pytest.mark.parametrize(
    ("moment", "following"),
    [
        (".postgres.*/base", "stop"),
        (".postgres.*/base", "start"),
        ("run/alive", "stop"),
        ("run/sockets/redis", "start"),
        ("run/sockets/grid", "start"),
    ],
)
def test_a_killed_start_is_cleared_by_the_next_command(executor, moment, following):
    sockets = kill_when(executor, executor.start_words, moment)
    if following == "start":
        report = json.loads(executor.run(*executor.start_words, "--json").stdout)
        assert (report["healthy"], len(report["workers"])) == (True, 1)
        assert leftovers(executor) == {"run"}
        assert len(executor.processes("supervisord")) == 1
    else:
        executor.run("stop")
        assert (executor.processes(), leftovers(executor)) == ({}, set())
    assert not sockets.exists()


def test_a_killed_stop_is_finished_by_the_next_command(executor):
    executor.run(*executor.start_words)
    staged = executor.folder / "worker/cas/staging/cut-off/read-only"
    staged.mkdir(mode=0o500, parents=True)
    first = executor.processes().keys()
    sockets = kill_when(executor, ["stop"], "run/unsettled")
    assert not executor.status()["healthy"]
    executor.run("start")
    assert not first & executor.processes().keys()
    assert not sockets.exists()
    assert not staged.parent.exists()
    kill_when(executor, ["stop"], "run/unsettled")
    executor.run("stop")
    assert (executor.processes(), leftovers(executor)) == ({}, set())


def test_a_program_that_keeps_ending_fails_the_start(executor):
    (executor.folder / "postgres").mkdir(parents=True)
    (executor.folder / ".run.lock").touch()
    assert "postgres did not start" in executor.run(*executor.start_words, expect=1).stderr
    assert executor.processes() == {}


def test_the_reports_keep_the_released_keys(executor, tmp_path, cleanup):
    started = executor.run(*executor.start_words, "--gpus", "sm90,sm120", "--json").stdout
    report = executor.status()
    assert json.loads(started) == report
    offers = sorted((worker["gpu"], worker["jobs"]) for worker in report["workers"].values())
    assert offers == [("none", 2), ("sm120", 1), ("sm90", 1)]
    recorded = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], "tests/compatibility/46859d1")
    released = json.loads((recorded / "interface.json").read_text())["running_executor"]
    assert set(released) <= json_keys(report | {"workers": list(report["workers"].values())})

    other = Executor(tmp_path / "other")
    cleanup.callback(other.__exit__)
    joined = other.run("join", executor.address, "--gpus", "sm80", "--json").stdout
    assert list(json.loads(joined)["workers"].values()) == [{"gpu": "sm80", "jobs": 1}]
    stops = [json.loads(other.run("stop", "--json").stdout)["stopped"] for _ in range(2)]
    assert stops == [True, False]
