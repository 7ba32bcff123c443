"""`enginekiln cache`, its pruning, and the repair of damaged files in the cache."""

import fcntl
import json
import os
import shutil

import pytest
from support import toy


def size(project):
    return json.loads(project.run("cache", "--json").stdout)["bytes"]


def test_prune_keeps_what_a_lane_needs_and_what_is_not_ours(project):
    lane = toy.Lane(project, fix=toy.engine_diff("return 5", "return 55"))
    built, needed = lane.built(), size(project)
    toy.publish(project.index, "9.1")
    project.run("build", "vllm==9.1", "--arch=sm120", "-o", "out")
    (theirs := project.root / "cache/notes.txt").write_text("mine")
    full = size(project)
    planned = json.loads(project.run("cache", "prune", "--dry-run", "--json").stdout)["bytes"]
    assert size(project) == full
    project.run("cache", "prune")
    assert needed <= size(project) == full - planned < full
    shutil.rmtree(project.index)
    assert "Preparing" not in project.run("build", "toy", "--arch=sm120", "-o", "out").stderr
    assert lane.built() == built
    project.run("cache", "prune", "--all")
    assert (size(project), theirs.read_text()) == (0, "mine")


def test_prune_does_not_pull_files_from_under_a_command(project):
    (project.root / "cache").mkdir()
    folder = os.open(project.root / "cache", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_SH)
    assert "is using" in project.run("cache", "prune", expect=1).stderr
    os.close(folder)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 8] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, os.unlink, lambda path: path.write_bytes(b"")])
def test_each_damaged_file_of_the_cache_is_made_again(project, damage):
    project.write_series(fix=toy.engine_diff("return 5", "return 55"))
    expected = project.build().read_bytes()
    kinds = ("derived/*/*/*.whl", "derived/*/*/sources.zip", "derived/*/.*.sha256", "**/file")
    for pattern in kinds:
        found = list((project.root / "cache").glob(pattern))
        assert found
        for path in found:
            damage(path)
        assert project.build().read_bytes() == expected
