"""A change to several folders that stops half way, and locks on folders."""

import fcntl
import json
import os
import shutil
import subprocess

import pytest

from enginekiln.base import git, transaction
from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive_folder

OLD = {"lane/a": b"a", "series/b": b"b", "series/c": b"c", "series/d": b"d"}
NEW = {"lane/a": b"\xff\r\n", "series/b": b"B", "series/c": b"C", "series/e": b""}


def state(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture
def change(tmp_path, monkeypatch):
    transaction.write_all({tmp_path / name: data for name, data in OLD.items()})
    real = os.replace

    def with_disk_full_at(path):
        def replace(source, target):
            if target == tmp_path / path:
                raise OSError("the disk is full")
            real(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            with pytest.raises(OSError, match="full"):
                transaction.write_all({tmp_path / name: NEW.get(name) for name in OLD | NEW})

    return with_disk_full_at


def test_a_failure_before_the_change_is_committed_leaves_nothing(tmp_path, change):
    change(f"lane/{transaction.JOURNAL}")
    assert state(tmp_path) == OLD


@pytest.mark.parametrize("folder", ["lane", "series"])
def test_reading_either_folder_finishes_an_interrupted_change_to_both(tmp_path, change, folder):
    change("series/c")
    assert transaction.read_whole(tmp_path / folder, lambda: state(tmp_path)) == NEW


def test_an_edit_made_since_is_not_overwritten(tmp_path, change):
    change("series/c")
    (tmp_path / "series/c").write_text("mine")
    with pytest.raises(InputError, match="series/c was edited"):
        transaction.settle(tmp_path / "lane")
    (tmp_path / "series/c").rename(tmp_path / "saved")
    transaction.settle(tmp_path / "lane")
    assert state(tmp_path) == NEW | {"saved": b"mine"}


def test_a_copy_of_one_folder_is_refused(tmp_path, change):
    change("series/c")
    copy = shutil.copytree(tmp_path / "series", tmp_path / "elsewhere/series")
    with pytest.raises(InputError, match="half changed"):
        transaction.settle(copy)


def test_a_journal_changes_no_file_outside_its_folder(tmp_path):
    (folder := tmp_path / "series").mkdir()
    fields = {"format": 1, "token": "0", "folders": ["."], "writes": [["../x", None, "x"]]}
    (folder / transaction.JOURNAL).write_text(json.dumps(fields))
    with pytest.raises(InputError, match="not beside it"):
        transaction.settle(folder)
    assert not (tmp_path / "x").exists()


def test_a_read_is_repeated_if_the_folder_changes_during_it(tmp_path):
    transaction.write_all({tmp_path / "a": b"old", tmp_path / "b": b"old"})

    def read():
        first = (tmp_path / "a").read_bytes()
        transaction.write_all({tmp_path / "a": b"new", tmp_path / "b": b"new"})
        return first, (tmp_path / "b").read_bytes()

    assert transaction.read_whole(tmp_path, read) == (b"new", b"new")


def test_a_folder_that_was_made_only_to_be_locked_is_removed(tmp_path):
    with exclusive_folder(tmp_path / "a/b"), exclusive_folder(tmp_path / "a/../a/b"):
        assert (tmp_path / "a/b").is_dir()
    assert list(tmp_path.iterdir()) == []


def test_a_git_that_outlives_its_command_keeps_the_folder_locked(tmp_path, monkeypatch):
    started = []

    def start(command, pass_fds, **_):
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=pass_fds))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", start)
    with exclusive_folder(tmp_path):
        git.run(tmp_path, "stripspace")
    folder = os.open(tmp_path, os.O_RDONLY)
    with started[0], pytest.raises(BlockingIOError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)
