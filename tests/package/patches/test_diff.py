"""The reader and writer of diffs, with git's own diffs as the oracle."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.engines.source import File
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.patching import git_apply, write_file

LINES = [
    b"\n",
    b"a\n",
    b"b\n",
    b"-- x\n",
    b"++ y\n",
    b"@@ z\n",
    b"\\ w\n",
    b"dos\r\n",
    b"\xff\x0c\n",
    b"- \n",
]
FILES = st.builds(
    lambda lines, tail, executable: File(b"".join(lines) + tail, executable),
    st.lists(st.sampled_from(LINES), max_size=25),
    st.sampled_from([b"", b"", b"open"]),
    st.booleans(),
)
NAMES = ["p/a.txt", "p/two words.txt", "p/ü.txt", 'p/q"uote.txt']
TREES = st.dictionaries(st.sampled_from(NAMES), FILES, max_size=3)


def git_diff(before, after):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        git.run(folder, "init")
        trees = []
        for files in (before, after):
            git.run(folder, "rm", "-rf", ".")
            for path, file in files.items():
                write_file(folder / path, file)
            git.run(folder, "add", "-A")
            trees.append(git.run(folder, "write-tree").stdout.decode().strip())
        return git.run(folder, "diff", "-M", *trees).stdout


@given(TREES, TREES)
def test_what_git_writes_is_read_and_rewritten_to_the_same_effect(before, after):
    assume(before != after)
    text = git_diff(before, after)
    diff = read_diff(text, "x.patch")
    result = git_apply(diff, {name: before.get(name) for name in NAMES})
    assert result == {name: after.get(name) for name in NAMES}
    assert read_diff(diff.render(), "x.patch").render() == diff.render()
    assert read_diff(text.replace(b"\n", b"\r\n"), "x.patch").render() == diff.render()


PIECES = [
    "diff --git a/x b/x",
    "--- a/x",
    "+++ b/x",
    "--- /dev/null",
    "@@ -1,2 +1,2 @@",
    "@@",
    "@@ -0,0 +1 @@",
    " c",
    "-o",
    "+n",
    "",
    "\\ No",
    "rename to y",
    "new file mode 100644",
    "-- ",
    '+++ "b/\\',
]


@given(st.lists(st.sampled_from(PIECES), max_size=12), st.booleans())
def test_any_text_is_read_or_refused_by_name(pieces, recount):
    try:
        outcome = read_diff("\n".join(pieces).encode(), "x.patch", recount=recount).render()
    except InputError as error:
        outcome = str(error).encode()
    assert outcome.startswith((b"diff --git", b"x.patch"))


def test_a_mail_gives_its_subject_and_not_its_signature():
    mail = (
        b"From 1 Mon Sep 17 00:00:00 2001\nSubject: [PATCH 1/2] Fix the\n  thing\n\nBody\n---\n"
        b" x | 2 +-\n\ndiff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n-- \n2.39.5\n"
    )
    diff = read_diff(mail, "x.patch")
    assert diff.subject == "Fix the thing"
    assert diff.files[0].hunks[0].lines == ("-a\n", "+b\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"diff --git a/x b/x\nindex 1..2 100644\nGIT binary patch\n", "binary"),
        (b"diff --git a/x b/x\nnew file mode 120000\n", "link"),
        (b"diff --git a/x b/y\nrename from x\nrename to ../y\n", "leaves the source tree"),
        (b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\nnote\n@@ -5 +5 @@\n-c\n+d\n", "cut off from"),
        (b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+a\n", "is empty"),
    ],
)
def test_what_would_be_lost_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read_diff(text, "x.patch")
