"""Tests `enginekiln install`, `status`, and the defaults of the commands that build."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import nvml, served, toy

from enginekiln.cli import main
from enginekiln.serving import site_files

INSTALL = "install", "toy", "--arch=sm120", "--into"


@pytest.fixture
def lane(project, run):
    served.publish_vllm(project.index, files={"vllm/old/gone.py": "X = 1\n"}, requires=["part"])
    toy.write_wheel(project.index, {"part.py": "X = 1\n"}, "part", "1.0")
    return toy.Lane(project, first=toy.engine_diff("return 3", "return 33"))


@pytest.fixture
def run(importer, capsys):
    """Runs a command in this process, which is quicker, and returns all that it prints."""

    def run(*words, expect=0):
        code, said = main(list(map(str, words))), capsys.readouterr()
        assert code == expect, said.out + said.err
        return said.err + said.out

    return run


def site_of(project, name="env"):
    return next((project.root / name).glob("lib/*/site-packages"))


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and (path.read_bytes(), path.stat().st_mode)
        for path in folder.rglob("*")
    }


def assert_as_fresh(project, run):
    """Installs anew at the same path, which bytecode and launchers hold."""
    (project.root / "env").rename(updated := project.root / "updated")
    run(*INSTALL, "env")
    assert contents(updated / "lib") == contents(project.root / "env/lib")
    assert sorted(os.listdir(updated / "bin")) == sorted(os.listdir(project.root / "env/bin"))
    shutil.rmtree(updated)


def test_edits_are_installed_file_by_file_and_give_a_fresh_install(project, lane, run):
    run(*INSTALL, "env")
    run("edit", "toy")
    untouched = (site_of(project) / "vllm/kernel.py").stat()
    lane.replace("return 5", "return 55")
    lane.git("commit", "-am", "Fifty more")
    lane.git("mv", "vllm/vendored.py", "vllm/moved.py")
    shutil.rmtree(lane.tree / "vllm/old")
    (lane.tree / "vllm/new").mkdir()
    (lane.tree / "vllm/new/tool.py").write_text("Y = 2\n")
    (lane.tree / "vllm/new/tool.py").chmod(0o755)
    (lane.tree / "vllm/.#engine.py").symlink_to("an editor's lock")
    before = lane.git("status", "--short"), lane.files()
    said = run(*INSTALL, "env", "--json")
    assert "takes the edits in worktrees/toy (new or changed commits; uncommitted" in said
    written = json.loads(said[said.index("{") :])["written"]
    ours = [path for path in written if "_enginekiln" not in path]
    assert ours == ["vllm/engine.py", "vllm/moved.py", "vllm/new/tool.py"]
    assert (lane.git("status", "--short"), lane.files()) == before
    assert os.path.samestat(untouched, (site_of(project) / "vllm/kernel.py").stat())
    assert "nothing had to change" in run(*INSTALL, "env")
    assert "No errors." in run("doctor", "--python", "env")
    assert_as_fresh(project, run)
    python = project.root / "env/bin/python"
    code = "from vllm import engine, moved; print(engine.step_3(), engine.step_5())"
    assert subprocess.check_output([python, "-I", "-c", code]) == b"33 55\n"
    pip = [sys.executable, "-m", "uv", "pip", "check", "--no-cache", "--python", python]
    subprocess.run(pip, check=True)


def test_a_killed_install_fails_the_doctor_and_the_next_completes_it(
    project, lane, run, monkeypatch
):
    run(*INSTALL, "env")
    project.write_series(other=toy.diff("vllm/half.py", None, "X = 1\n"))
    (lane.patches / "first.patch").unlink()

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(site_files, "compile_bytecode", die)
        run(*INSTALL, "env", expect=130)
    assert "has not finished" in run("doctor", "--python", "env", expect=1)
    assert "out of date" in run("status")
    (lane.patches / "series").write_text("# other.patch\n")
    run(*INSTALL, "env")
    assert "No errors." in run("doctor", "--python", "env")
    assert_as_fresh(project, run)


def test_a_hand_edit_is_replaced_and_kept_and_a_removed_package_goes(project, lane, run):
    project.install()  # By stock pip.
    (site_of(project) / "vllm/kernel.py").write_text("MINE = 1\n")
    assert "The edit is in" in run(*INSTALL, "env")
    assert (project.root / "env/overwritten/vllm/kernel.py").read_text() == "MINE = 1\n"
    assert (site_of(project) / "vllm/kernel.py").read_text() == served.KERNEL
    run("pin", "toy", "toy", "--remove", "part")
    assert "removed part" in run(*INSTALL, "env")
    assert not list(site_of(project).rglob("part*"))


def test_what_is_not_ours_to_change_is_refused(project, lane, run):
    (project.root / "papers").mkdir()
    (project.root / "papers/thesis.tex").write_text("mine")
    assert "is no virtual environment" in run(*INSTALL, "papers", expect=1)
    (project.root / "old/lib/python3.9/site-packages").mkdir(parents=True)
    (project.root / "old/pyvenv.cfg").touch()
    assert "has Python 3.9" in run(*INSTALL, "old", expect=1)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    shutil.unpack_archive(project.upstream, site_of(project), "zip")
    before = contents(project.root / "env/lib")
    assert "has a vllm that enginekiln did not install" in run(*INSTALL, "env", expect=1)
    assert contents(project.root / "env/lib") == before
    run("edit", "toy")
    lane.replace("return 5", "return (")
    assert "invalid as Python" in run(*INSTALL, "new", expect=1)
    assert not (project.root / "new").exists()
    project.write_series(first=toy.engine_diff("return 3", "return 34"))
    assert "has changed, and worktrees/toy has other edits" in run(*INSTALL, "new", expect=1)


def test_the_status_and_the_builds_name_unexported_edits(project, lane, run):
    (project.root / "recipes").mkdir()
    (project.root / "recipes/small.yaml").write_text("lane: toy\nmodel: org/small\n")
    run(*INSTALL, "env")
    run("edit", "toy/part")
    assert "has toy, and is up to date" in run("status")
    (project.root / "worktrees/toy.part/part.py").write_text("X = 2\n")
    status = json.loads(run("status", "--json"))
    assert status["lanes"] == [{"name": "toy", "release": "vllm 9.0", "patches": ["first.patch"]}]
    assert status["recipes"] == [{"name": "small", "lane": "toy", "model": "org/small"}]
    assert [(e["name"], e["uncommitted"]) for e in status["edits"]] == [("toy/part", ["part.py"])]
    assert [each["up_to_date"] for each in status["environments"]] == [False]
    for command, spec in (("build", "toy/part"), ("bundle", "small")):
        said = run("-q", command, spec, "--arch=sm120", "-o", command)
        assert "warning: this leaves out the edits in worktrees/toy.part" in said
    run(*INSTALL, "env")
    assert (site_of(project) / "part.py").read_text() == "X = 2\n"
    assert "has toy, and is up to date" in run("status")


def test_a_build_is_for_this_gpu_and_replaces_only_its_last_wheel(project, lane, run, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for gpus, code, cause in (([], 2, "no GPU is visible"), ([75], 1, "no GPU code for sm75")):
        monkeypatch.setattr("ctypes.CDLL", nvml.FakeNvml(gpus).load)
        assert cause in run("build", "toy", expect=code)
    monkeypatch.setattr("ctypes.CDLL", nvml.FakeNvml([120, 120]).load)
    variants = ((), ("--arch=sm90",), ("--without=first",))
    first, *others = (run("-q", "build", "toy", *words).strip() for words in variants)
    assert first.startswith("dist/vllm-9.0+sm120.p")
    project.write_series(first=toy.engine_diff("return 3", "return 34"))
    second = run("-q", "build", "toy").strip()
    assert {f"dist/{name}" for name in os.listdir("dist")} == {second, *others}


def test_check_ends_with_a_summary_and_cuts_a_long_conflict(project, run):
    changed = toy.ENGINE.replace("return", "yield")
    conflict = toy.diff("vllm/engine.py", changed, changed.replace("yield", "yield 1 +"))
    project.write_series(fits=toy.diff("vllm/new.py", None, "X = 1\n"), clashes=conflict)
    short, long = (
        run("check", "vllm==9.0", "--patches=patches", v, expect=1) for v in ("-q", "-v")
    )
    assert short.endswith("On vllm 9.0, of 2 patches: 1 fits as it is, 1 does not fit.\n")
    assert "--verbose shows" in short
    assert "yield 4" in long
    assert "yield 4" not in short
