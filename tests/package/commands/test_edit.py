"""Tests `edit` and `export`, which turn a series into a git work tree and back."""

import pytest
from support import toy

FIRST = "# Why: one.\n\n" + toy.engine_diff("return 1\n", "return -1\n")
SECOND = "Second\n\nWhy: two.\n\n" + toy.engine_diff("return 9", "return -9")


@pytest.fixture
def lane(project):
    lane = toy.Lane(project, first=FIRST, second=SECOND)
    (lane.patches / "first.patch").write_bytes(
        b"\xef\xbb\xbf" + FIRST.replace("\n", "\r\n").encode()
    )
    (lane.patches / "series").write_text("# Mine.\nfirst.patch\n# About two.\nsecond.patch")
    assert project.run("edit", "toy").stdout == "worktrees/toy\n"
    return lane


def test_an_untouched_round_trip_changes_no_byte(project, lane):
    before = lane.files()
    assert len(lane.git("log", "--oneline").splitlines()) == 3
    assert "return -9" in (lane.tree / "vllm/engine.py").read_text()
    lane.git("commit", "--amend", "--no-edit", "--cleanup=strip")
    project.run("export", "toy")
    assert lane.files() == before


def test_amended_and_new_commits_become_patches_under_their_headers(project, lane):
    first = (lane.patches / "first.patch").read_bytes()
    lane.replace("return -9", "return -99")
    lane.git("commit", "-a", "--amend", "--no-edit")
    (lane.tree / "vllm/new.py").write_text("NEW = 1")
    lane.git("add", ".")
    lane.git("commit", "-m", "Add a module\n\nWhy: three.")
    project.run("export", "toy")
    assert (lane.patches / "first.patch").read_bytes() == first
    assert (lane.patches / "second.patch").read_text().startswith("Second\n\nWhy: two.\n\ndiff")
    assert (
        (lane.patches / "add-a-module.patch").read_text().startswith("Add a module\n\nWhy: three.")
    )
    built = lane.built()
    assert built["vllm/engine.py"] == (lane.tree / "vllm/engine.py").read_bytes()
    assert built["vllm/new.py"] == b"NEW = 1"
    before = lane.files()
    project.run("export", "toy")
    assert lane.files() == before


def test_dropping_a_commit_removes_its_file_and_its_comment(project, lane):
    lane.git("reset", "--hard", "HEAD~")
    assert "removed patches/toy/second.patch" in project.run("export", "toy").stdout
    assert (lane.patches / "series").read_text() == "# Mine.\nfirst.patch\n"


def test_neither_command_overwrites_unsaved_work(project, lane):
    lane.replace("return 5", "return 55")
    project.run("edit", "toy")
    assert "in no commit, such as vllm/engine.py" in project.run("export", "toy", expect=1).stderr
    lane.git("commit", "-am", "Mine")
    (lane.patches / "second.patch").write_text(SECOND.replace("-9", "-90"))
    before = lane.files()
    assert "not exported" in project.run("edit", "toy", expect=1).stderr
    assert "would undo that" in project.run("export", "toy", expect=1).stderr
    assert lane.files() == before
    assert "return 55" in (lane.tree / "vllm/engine.py").read_text()
    project.run("export", "toy", "--force")
    assert b"return 55" in lane.built()["vllm/engine.py"]


def test_a_changed_series_reopens_a_saved_work_tree(project, lane):
    lane.git("branch", "keep-me")
    (lane.patches / "second.patch").write_text(SECOND.replace("-9", "-90"))
    project.run("edit", "toy")
    assert "return -90" in (lane.tree / "vllm/engine.py").read_text()
    assert "keep-me" in lane.git("branch")


def test_a_commit_that_would_not_build_is_not_exported(project, lane):
    before = lane.files()
    lane.replace("return 5", "return (")
    lane.git("commit", "-am", "Break it")
    assert "invalid as Python" in project.run("export", "toy", expect=1).stderr
    assert lane.files() == before


def test_a_built_in_lane_is_not_edited_in_place(project):
    assert "is built in" in project.run("edit", "vllm", expect=1).stderr
