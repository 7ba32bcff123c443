"""Tests that a real executor sends each action to the right worker, for many clients at once."""

import itertools
import time

from support.executor import Executor, runners_of

BUILD = """
step(name = "compiled", script = "echo sees:$CUDA_VISIBLE_DEVICES:$SECRET")
[script_test(
    name = name,
    srcs = [":compiled"],
    script = "date +start=%s.%N; cat compiled.out; sleep 1; echo on:$CUDA_VISIBLE_DEVICES; date +end=%s.%N",
    exec_properties = {"test.gpu": name.split("_")[0]},
) for name in ["sm90_a", "sm90_b", "sm90_c", "sm120_a", "sm89_a"]]
"""  # noqa: E501


def test_tests_go_to_their_gpu_one_at_a_time(start, client, cleanup, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "of the operator")
    executor = start("--gpus", "sm90")
    other = Executor(tmp_path / "other machine")
    cleanup.callback(other.__exit__)
    other.run("join", executor.address, "--gpus", "sm80,sm120")
    user = client(BUILD)
    flags = ("--config=remote", f"--remote_executor={executor.url}")
    output = user.run("test", *flags, ":sm90_a", ":sm90_b", ":sm90_c", ":sm120_a")
    assert runners_of(output).keys() == {"remote"}
    offered = sorted(worker["gpu"] for worker in executor.status()["workers"].values())
    assert offered == ["none", "sm120", "sm80", "sm90"]

    def log(name):
        return (user.root / f"bazel-testlogs/{name}/test.log").read_text().split()[-4:]

    assert log("sm120_a")[1:3] == ["sees::", "on:1"]
    runs = sorted(map(log, ["sm90_a", "sm90_b", "sm90_c"]))
    assert [run[2] for run in runs] == ["on:0"] * 3
    for earlier, later in itertools.pairwise(runs):
        assert float(earlier[3].removeprefix("end=")) < float(later[0].removeprefix("start="))

    refusal = user.run("test", *flags, ":sm89_a", succeeds=False)
    assert "needs a worker with gpu=sm89" in refusal
    assert "enginekiln executor join" in refusal


def test_actions_that_need_all_the_memory_take_turns(start, client):
    executor = start("--jobs", "3")
    script = "date +%s.%N; sleep 3; date +%s.%N"
    user = client(f'[step(name = name, script = "{script}") for name in ["a", "b"]]')
    flags = ("--config=remote", f"--remote_executor={executor.url}", ":a", ":b")
    for gigabytes, takes_turns in {9999: True, 2: False}.items():
        user.run("build", f"--action_env=ENGINEKILN_MEMORY_GB={gigabytes}", *flags)
        first, second = sorted(list(map(float, user.output(name).split())) for name in "ab")
        assert (first[1] < second[0]) == takes_turns


def test_eight_clients_at_once_get_their_own_results(start, client):
    executor = start()
    build = """
step(name = "shared", script = "seq 300000")
step(name = "own", srcs = [":shared"], script = "tail -n %d $1")
"""
    users = [client(build % lines) for lines in range(1, 9)]
    flags = ("--config=remote", f"--remote_executor={executor.url}")
    builds = [user.start("build", *flags, ":own") for user in users]
    for lines, (user, process) in enumerate(zip(users, builds, strict=True), 1):
        user.finish(process)
        assert list(map(int, user.output("own").split())) == list(range(300001 - lines, 300001))


def test_a_reader_of_the_cache_adds_nothing_to_it(start, client):
    executor = start("--jobs", "0")
    user = client(f'step(name = "now", script = "echo {time.time()}")')

    def build(config):
        user.run("clean")
        return runners_of(user.run("build", config, f"--remote_cache={executor.url}", ":now"))

    assert "remote cache hit" not in build("--config=cache-readonly")
    assert executor.blobs() == []
    assert "remote cache hit" not in build("--config=cache")
    assert build("--config=cache-readonly") == {"remote cache hit": 1}
