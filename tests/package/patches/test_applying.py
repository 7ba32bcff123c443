"""A patch gives what it says or is refused, whatever git does and wherever the text stops."""

import os
import shutil
import tempfile
from contextlib import suppress

import pytest
from support import toy

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.engines.source import File, open_tree
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.patching import PatchedTree, write_file
from enginekiln.patches.replay import replay
from enginekiln.patches.series import Patch

TEXT = "".join(f"line {n}\n" for n in range(1, 41))
HEAD = "--- a/vllm/a.txt\n+++ b/vllm/a.txt\n"
EDIT = toy.diff("vllm/a.txt", TEXT, TEXT.replace("line 9\n", "nine\n"))
COPY = "diff --git a/vllm/a.txt b/vllm/b.txt\ncopy from vllm/a.txt\ncopy to vllm/b.txt\n"


@pytest.fixture
def apply(tmp_path):
    def changes(text, base=TEXT):
        files = {"vllm/a.txt": base, "vllm/deep/b.txt": ""}
        with open_tree(toy.write_wheel(tmp_path, files), None) as source:
            tree = PatchedTree(source)
            tree.apply(Patch("x", "x.patch", read_diff(text.encode(), "x.patch")))
        return {path: file and file.data.decode() for path, file in tree.changes.items()}

    return changes


@pytest.mark.parametrize(
    "script",
    ["exit 0", '"$GIT" "$@"; echo more >> vllm/a.txt', '"$GIT" "$@"; chmod +x vllm/a.txt'],
)
def test_a_wrong_result_from_git_is_detected(apply, tmp_path, monkeypatch, script):
    program = tmp_path / "other-git"
    write_file(program, File(f"#!/bin/sh\n{script}\n".encode(), executable=True))
    monkeypatch.setenv("GIT", shutil.which("git"))
    monkeypatch.setenv(git.PROGRAM_VARIABLE, str(program))
    with pytest.raises(InputError, match=r"git did not leave vllm/a\.txt as x\.patch says"):
        apply(EDIT)


def test_a_temporary_folder_in_a_checkout_changes_nothing(apply, tmp_path, monkeypatch):
    git.create(tmp_path)
    (folder := tmp_path / f"build{os.pathsep}sm120").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert apply(EDIT) == {"vllm/a.txt": TEXT.replace("line 9\n", "nine\n")}


@pytest.mark.parametrize(
    ("text", "base", "cause"),
    [
        (HEAD + "@@ -3,0 +4 @@\n+new\n", TEXT, "no context"),
        (HEAD + "@@ -2 +2 @@\n-x\n+y\n", "x\na\nb\nx\n", "no context"),
        # Git would add the line after the last x.
        (HEAD + "@@ -2 +2,2 @@\n x\n+y\n", "a\nx\nb\nx\n", "too little context"),
        # Git would give "bc".
        (HEAD + "@@ -1,2 +1,2 @@\n-a\n+A\n b\n\\ No newline\n", "a\nb\nc\n", "does not match"),
        (toy.diff("vllm/a.txt/b", None, "x\n"), TEXT, "vllm/a.txt both a file and a folder"),
        (toy.diff("vllm/deep", None, "x\n"), TEXT, "vllm/deep both a file and a folder"),
    ],
)
def test_what_git_would_get_wrong_is_refused(apply, text, base, cause):
    with pytest.raises(InputError, match=cause):
        apply(text, base)


def test_a_hunk_without_context_goes_where_its_line_says(apply):
    assert apply(HEAD + "@@ -1 +1 @@\n-x\n+y\n", "x\na\nx\n") == {"vllm/a.txt": "y\na\nx\n"}
    assert apply(HEAD + "@@ -1,0 +2 @@\n+y\n", "x\n") == {"vllm/a.txt": "x\ny\n"}


def test_a_copy_starts_from_the_file_before_its_own_commit(apply):
    together, apart = EDIT + COPY, EDIT + "From 0 Mon Sep 17 00:00:00 2001\n\n" + COPY
    assert apply(together)["vllm/b.txt"] == TEXT
    assert apply(apart)["vllm/b.txt"] == TEXT.replace("line 9\n", "nine\n")
    spellings = [read_diff(text.encode(), "x").render().decode() for text in (together, apart)]
    assert spellings[0] == "diff --git a/vllm/a.txt b/vllm/a.txt\n" + together
    assert apply(spellings[1]) == apply(apart)


def test_a_file_dated_at_the_epoch_is_not_taken_for_a_missing_one(apply):
    dated = EDIT.replace("a.txt\n", "a.txt\t1970-01-01 00:00:01.000000000 +0000\n")
    assert apply(dated) == apply(EDIT)


@pytest.mark.parametrize("recount", [False, True])
def test_a_diff_that_is_cut_off_anywhere_is_refused_unless_git_takes_it_too(tmp_path, recount):
    edited = TEXT.replace("line 5\n", "five\nmore\n").replace("line 11\n", "").replace("30", "3")
    before = {"a": File(TEXT.encode()), "b": None, "c": File(b"old\n"), "d": None}
    after = {"a": File(edited.encode()), "b": File(b"one\n4096\n"), "d": before["c"]}
    git.create(tmp_path)
    trees = []
    for files in (before, after):
        git.run(tmp_path, "rm", "-rf", ".")
        for path in filter(files.get, files):
            write_file(tmp_path / path, files[path])
        git.run(tmp_path, "add", "-A")
        trees.append(git.text(tmp_path, "write-tree"))
    whole = git.output(tmp_path, "diff", "-M", *trees)
    taken = set()
    for size in range(len(whole) + 1):
        with suppress(InputError):
            files = read_diff(whole[:size], "x", recount=recount).files
            if isinstance(replay(files, before), dict):
                taken.add(whole[:size].removesuffix(b"\n") + b"\n")
    # Only between hunks and files, where no reader can tell.
    assert whole in taken
    assert [
        text for text in taken if git.run(tmp_path, "apply", "--stat", stdin=text).returncode
    ] == []
    assert all(
        whole[len(text) :].startswith((b"diff", b"@@", b"index")) for text in taken - {whole}
    )


@pytest.mark.parametrize(
    "counts", ["-6,9 +6,7", "-6,7 +6,8", "-6,8 +6,8", "-6,3 +6,3", "-6,5 +6,99"]
)
@pytest.mark.parametrize("end", ["\n", ""])
def test_counts_that_were_spoiled_by_hand_are_corrected(counts, end):
    spoiled = EDIT.replace("-6,7 +6,7", counts).removesuffix("\n") + end
    lines = read_diff(spoiled.encode(), "x", recount=True).files[0].hunks[0].lines
    assert "".join(lines).rstrip() == EDIT.partition("@@\n")[2].rstrip()
