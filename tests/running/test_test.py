"""Tests `enginekiln test` on a toy engine."""

import json
import signal
import subprocess
import sys

import pytest
from support import nvml, served, toy

from enginekiln.gpu.arch import parse_archs
from enginekiln.lanes.specs import resolve
from enginekiln.lanes.target import Target
from enginekiln.patches.series import read_series
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.runner import local_runner
from enginekiln.pipeline.selection import Series

HARMLESS = toy.engine_diff("return 5", "return 55")
SCALED = served.kernel_diff("SCALE = 1.0", "SCALE = 1.05")
SLOWER = served.kernel_diff("TOKEN_MS = 10", "TOKEN_MS = 12")
# Two launches in a row are quick, and the next two are three times as slow.
WAVERING = """
import pathlib
LOG = pathlib.Path.home() / "launches"
TOKEN_MS = 30 if LOG.exists() and LOG.read_text().count("\\n") % 4 > 1 else 10
"""
UPSTREAM_TESTS = {
    "tests/__init__.py": "",
    "tests/conftest.py": "import tblib\n",
    "tests/test_engine.py": (
        "import os, pytest\nfrom vllm import engine\n"
        "def test_three(): assert engine.step_3() == 3\n"
        "@pytest.mark.asyncio\nasync def test_five(): assert engine.step_5() == 5\n"
        "def test_broken(): assert engine.step_1() == 2\n"
        "def test_crash():\n    if engine.step_5() != 5: os.abort()\n"
    ),
    "tests/test_needs_more.py": "import vllm.engine, absent_package\n",
    "tests/test_unrelated.py": "import vllm.kernel\ndef test_it(): assert 0\n",
}


def report_of(machine, *words, expect=0, rest=()):
    done = machine.run("test", "toy", "--json", *words, "--", "model", *rest, expect=expect)
    assert not machine.survivors
    return json.loads(done.stdout)


def failing(report):
    checks = report["answers"] | report["speed"]
    return [name for name, check in checks.items() if not check["ok"]]


@pytest.fixture
def prompts(project):
    """As Notepad saves them."""
    (project.root / "p.txt").write_bytes("onceupon\r\n\r\nthereare\r\n".encode("utf-16"))
    return "--prompts=p.txt"


def test_a_harmless_patch_passes_also_behind_an_api_key(machine, project):
    toy.Lane(project, harmless=HARMLESS)
    report = report_of(machine, rest=["--api-key", "made-up"])
    assert (report["ok"], report["prompts"], len(machine.launches)) == (True, 16, 3)
    assert {check["patched"] for check in report["answers"].values()} == {0}
    speed = report["speed"]["next_token_ms"]
    assert [*speed["patched"][0], *speed["unpatched"][1]] == pytest.approx([10] * 10, rel=0.03)


def test_a_scaled_kernel_fails_unless_the_users_limit_allows_it(machine, project, prompts):
    toy.Lane(project, scaled=SCALED)
    report = report_of(machine, prompts, "--rounds=0", expect=1)
    assert "prefill_logprobs" in failing(report)
    assert (report["prompts"], report["answers"]["changed_replies"]["patched"]) == (2, 0)
    assert report_of(machine, prompts, "--rounds=0", "--max-difference=1")["ok"]


def test_a_fifth_slower_fails_unless_the_users_limit_allows_it(machine, project, prompts):
    toy.Lane(project, slower=SLOWER)
    assert failing(report_of(machine, prompts, expect=1)) == ["next_token_ms", "tokens_per_second"]
    said = machine.run("test", "toy", prompts, "--max-slowdown=30", "--", "model").stdout
    assert said.endswith("Passed.\n")


@pytest.mark.parametrize(
    ("patch", "faults"), [(HARMLESS, []), (SLOWER, ["next_token_ms", "tokens_per_second"])]
)
def test_on_a_drifting_machine_the_servers_run_side_by_side(
    machine, project, prompts, patch, faults
):
    toy.Lane(project, changed=patch)
    project.environment["TOY_DRIFT"] = "1"
    report = report_of(machine, prompts, expect=int(bool(faults)), rest=["--api-key=made-up"])
    assert (failing(report), report["side_by_side"], len(machine.launches)) == (faults, True, 5)
    later = report["speed"]["next_token_ms"]
    assert later["verdict"] != "undecided"
    assert later["slowdown"] == pytest.approx(20 if faults else 0, abs=3)


def test_a_model_that_does_not_fit_twice_goes_on_in_turn(machine, project, prompts):
    toy.Lane(project, harmless=HARMLESS)
    project.environment["TOY_DRIFT"] = "1"
    words = "test", "toy", prompts, "--json", "--max-slowdown=50", "--verbose"
    done = machine.run(*words, "--", "model", "--weights=0.6")
    assert "no memory is left for the KV cache" in done.stderr
    assert not json.loads(done.stdout)["side_by_side"]
    assert len(machine.launches) > 3
    assert not machine.survivors


def test_no_second_server_starts_if_the_first_took_most_of_the_memory(machine, project, prompts):
    toy.Lane(project, harmless=HARMLESS)
    project.environment["TOY_DRIFT"] = "1"
    free = "import enginekiln.serving.comparison.servers as s; s.available_gb = [50, 120].pop; "
    machine.command[-1] = free + machine.command[-1]
    words = "test", "toy", prompts, "--json", "--max-slowdown=50", "--verbose"
    done = machine.run(*words, "--", "model")
    assert "too little memory for a second server" in done.stderr
    assert not json.loads(done.stdout)["side_by_side"]


def test_a_speed_that_varies_too_much_is_undecided_and_never_passes(machine, project, prompts):
    served.publish_vllm(project.index, files={"vllm/kernel.py": served.KERNEL + WAVERING})
    toy.Lane(project, harmless=HARMLESS)
    said = machine.run("test", "toy", prompts, "--rounds=1", "--", "model", expect=1).stdout
    assert said.splitlines()[-1].startswith("Undecided: the speed varies too much")
    assert len(machine.launches) == 17


def test_an_uncommitted_edit_to_the_text_alone_fails(machine, project, prompts):
    lane = toy.Lane(project)
    project.run("edit", "toy")
    loud = served.KERNEL.replace("return text", "return text.upper()")
    (lane.tree / "vllm/kernel.py").write_text(loud)
    said = machine.run("test", "toy", prompts, "--rounds=0", "--", "model", expect=1).stdout
    assert "the same tokens, but another text" in said


def test_an_engine_that_does_not_start_shows_its_error(machine, project, prompts):
    doc, crash = '"""Runs before the server listens."""', "raise RuntimeError('no kernel image')"
    toy.Lane(project, crash=served.kernel_diff(doc, crash))
    assert "RuntimeError: no kernel image" in report_of(machine, prompts, expect=1)["failure"]
    said = machine.run("test", "toy", "--keep=crash", "--", "model", expect=1).stderr
    assert "without the patches, the server ended with code 1" in said


def test_upstreams_tests_that_only_the_patches_fail_are_named(machine, project, prompts):
    served.publish_vllm(project.index, sdist_only=UPSTREAM_TESTS)
    toy.Lane(project, changed=HARMLESS)
    found = report_of(machine, prompts, "--rounds=0", expect=1)["upstream_tests"]
    file, other = "tests/test_engine.py", "tests/test_needs_more.py"
    assert (found["files"], found["passed"]) == ([file, other], 1)
    assert found["regressions"] == [f"{file}::test_five", f"{file}::test_crash"]
    assert found["failing_anyway"] == [f"{file}::test_broken", other]


def test_bisect_finds_the_first_bad_patch_of_eight(machine, project, prompts):
    patches = {f"p{n}": toy.diff(f"vllm/new_{n}.py", None, "X = 1\n") for n in range(1, 9)}
    toy.Lane(project, **(patches | {"p3": SCALED, "p7": SLOWER}))
    command = [*machine.command, "test", "toy", prompts, "--", "model"]
    outcome = json.loads(machine.run("bisect", "toy", "--json", "--", *command).stdout)
    assert outcome["patch"] == "p3.patch"
    assert len(machine.launches) == outcome["runs"] + 2, "the unpatched results are reused"
    command[-1] = "./absent"
    assert "no model at" in machine.run("bisect", "toy", "--", *command, expect=1).stderr


def test_no_server_outlives_a_killed_test(machine, project):
    toy.Lane(project)
    with machine.start("test", "toy", "--reply-length=5000", "--", "model") as test:
        served.wait_for(lambda: machine.survivors, explain=lambda: test.log)
        test.end(signal.SIGKILL)
    served.wait_for(lambda: not machine.survivors, 10)


def test_the_program_of_the_bazel_test(machine, project, prompts, cache, monkeypatch):
    served.publish_vllm(project.index, sdist_only=UPSTREAM_TESTS)
    toy.Lane(project, changed=HARMLESS, scaled=SCALED)
    (project.root / "recipes").mkdir()
    (project.root / "recipes/mine.yaml").write_text(
        "lane: toy\nmodel: a/b\nargs: [--enforce-eager]\n"
    )
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("ENGINEKILN_CACHE", str(cache))
    project.run("bundle", "mine", "--arch=sm120")  # Downloads with the project's settings.
    spec = resolve("mine", Target())
    with local_runner() as runner:
        graph = Graph([Series(spec, read_series(spec.patches))], runner)
        runner.prepare(step := graph.comparison(parse_archs("sm120")))
        runner.call(step, project.root / "built")
    start = "import runpy; runpy.run_module('enginekiln.cli.engine_test', run_name='__main__')"
    words = ["built", "--arch=sm120", "--model-file=model/config.json", prompts, "--", "--seed=1"]
    command = [sys.executable, "-c", nvml.program([120], start), *words]
    done = subprocess.run(
        command, env=project.environment, capture_output=True, text=True, check=False
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 1
    assert done.stdout.endswith("change the answers, and fail upstream's tests.\n")
