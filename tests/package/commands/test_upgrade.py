"""Tests `check` and `upgrade` against a new release that affects each patch in another way."""

import json
import signal
import subprocess
import sys

import pytest
from support import toy

NEXT = "import os\n" + toy.ENGINE.replace("step_4", "fourth").replace(
    "return 7", "return -7"
).replace("return 10", "return 100")
PATCHES = {
    "clean": "Clean\n\n" + toy.engine_diff("return 1\n", "return -1\n"),
    "near": "Near\n\nWhy: kept.\n\n" + toy.engine_diff("return 3", "return -3"),
    "taken": "Taken\n\n" + toy.engine_diff("return 7", "return -7"),
}
# Its first hunk still fits.
CLASH = "Clash\n\n" + toy.diff(
    "vllm/engine.py",
    toy.ENGINE,
    toy.ENGINE.replace("return 5", "return -5").replace("return 10", "return -10"),
)
MERGED = NEXT.replace("return 1\n", "return -1\n").replace("return 3", "return -3")


@pytest.fixture(autouse=True)
def _next_release(project):
    toy.publish(project.index, "9.1", {"vllm/engine.py": NEXT})


def check(project, version, expect):
    result = project.run(
        "check", f"vllm=={version}", "--patches", "patches/toy", "--json", expect=expect
    )
    return {
        patch["name"].removesuffix(".patch"): patch
        for patch in json.loads(result.stdout)["patches"]
    }


def test_check_gives_each_patch_its_status(project):
    toy.Lane(project, **PATCHES, clash=CLASH)
    report = check(project, "9.1", 1)
    statuses = {name: patch["status"] for name, patch in report.items()}
    assert statuses == {
        "clean": "applies",
        "near": "merged",
        "taken": "upstreamed",
        "clash": "conflict",
    }
    (mismatch,) = report["clash"]["mismatches"]
    assert (mismatch["file"], mismatch["hunk"]) == ("vllm/engine.py", 2)
    assert "    return 100\n" in mismatch["nearest"]
    assert {patch["status"] for patch in check(project, "9.0", 0).values()} == {"applies"}
    assert (
        "+    return 100"
        in project.run("check", "vllm==9.1", "--patches", "patches/toy", expect=1).stdout
    )
    assert "give --patches" in project.run("check", "vllm==9.1", expect=2).stderr


def test_upgrade_moves_the_pins_and_the_series_together(project):
    lane = toy.Lane(project, **PATCHES)
    lines = project.run("upgrade", "toy", "9.1").stdout.splitlines()
    assert [line.split() for line in lines[:3]] == [
        ["applies", "clean.patch"],
        ["merged", "near.patch"],
        ["upstreamed", "taken.patch"],
    ]
    assert (lane.patches / "clean.patch").read_text() == PATCHES["clean"]
    assert (lane.patches / "near.patch").read_text().startswith("Near\n\nWhy: kept.\n")
    assert lane.built()["vllm/engine.py"].decode() == MERGED
    project.run("check", "toy")
    assert "already" in project.run("upgrade", "toy", "9.1").stdout


@pytest.mark.parametrize("finish", [("export", "toy"), ("upgrade", "toy", "9.1")])
def test_a_conflict_is_finished_in_the_work_tree(project, finish):
    lane = toy.Lane(project, clash=CLASH, **PATCHES)
    before = lane.files()
    for command in (("upgrade", "toy", "9.1"), finish):
        refusal = project.run(*command, expect=1).stderr
        assert "clash.patch is in conflict in worktrees/toy:\n  vllm/engine.py" in refusal
    assert lane.files() == before
    assert "<<<<<<<" in (lane.tree / "vllm/engine.py").read_text()
    (lane.tree / "vllm/engine.py").write_text(NEXT.replace("return 100", "return -100"))
    lane.git("add", ".")
    lane.git("rebase", "--continue")
    project.run(*finish)
    assert lane.built()["vllm/engine.py"].decode() == MERGED.replace("return 100", "return -100")
    assert (lane.patches / "clash.patch").read_text().startswith("Clash\n\ndiff")


def test_an_upgrade_that_is_given_up_or_fails_leaves_the_lane_as_it_was(project):
    lane = toy.Lane(project, clash=CLASH)
    before = lane.files()
    assert "no configured index" in project.run("upgrade", "toy", "9.7", expect=1).stderr
    toy.write_wheel(project.index, toy.PACKAGE, version="9.2", requires=["absent==1"])
    assert "cannot resolve" in project.run("upgrade", "toy", "9.2", expect=1).stderr
    project.run("upgrade", "toy", "9.1", expect=1)
    lane.git("rebase", "--abort")
    project.run("export", "toy")
    assert lane.files() == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_upgrade_changes_nothing_and_can_be_run_again(project, ending):
    lane = toy.Lane(project, **PATCHES)
    before = lane.files()
    command = [sys.executable, "-m", "enginekiln", "upgrade", "toy", "9.1"]
    with subprocess.Popen(
        command, cwd=project.root, env=project.environment, stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if line.startswith(b"Merging"))
        process.send_signal(ending)
    assert lane.files() == before
    project.run("upgrade", "toy", "9.1")
    assert lane.built()["vllm/engine.py"].decode() == MERGED


def test_a_companions_series_moves_with_the_engine(project):
    for version, text in (("9.0", toy.ENGINE), ("9.1", NEXT)):
        files = {"flashinfer/__init__.py": "", "flashinfer/engine.py": text}
        toy.write_wheel(project.index, files, name="flashinfer_python", version=version)
        toy.publish(project.index, version, requires=[f"flashinfer-python=={version}"])
    lane = toy.Lane(project)
    (project.root / "near.patch").write_text(PATCHES["near"].replace("vllm/", "flashinfer/"))
    project.run("import", "toy/flashinfer", "near.patch")
    assert check(project, "9.1", 1)["flashinfer-python/near"]["status"] == "merged"
    project.run("upgrade", "toy", "9.1")
    project.run("check", "toy")
    assert lane.built("toy/flashinfer")["flashinfer/engine.py"].decode() == NEXT.replace(
        "return 3", "return -3"
    )
