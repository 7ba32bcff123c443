"""Diffs as people save them. The expected file is always written out in full."""

import pytest
from support import toy

PATCHED = toy.ENGINE.replace("return 5", "return 55")
CLEAN = toy.engine_diff("return 5", "return 55")
MAIL = (
    "From 0123abc Mon Sep 17 00:00:00 2001\nFrom: A Model <model@example.invalid>\n"
    "Subject: [PATCH 1/1] Return more\n\nBecause.\n---\n vllm/engine.py | 2 +-\n\n"
)


def with_path(path):
    return CLEAN.replace("a/vllm/engine.py", path).replace("b/vllm/engine.py", path)


SAVED = {
    "git": CLEAN,
    "mail": MAIL + "diff --git a/vllm/engine.py b/vllm/engine.py\n" + CLEAN + "-- \n2.39.5\n",
    "installed": with_path("a/usr/local/lib/python3.12/dist-packages/vllm/engine.py"),
    "absolute": with_path("/opt/venv/lib/python3.12/site-packages/vllm/engine.py"),
    "checkout": with_path("vllm-9.0/vllm/engine.py"),
    "in the package": with_path("a/engine.py"),
    "backup": CLEAN.replace("a/vllm/engine.py", "engine.py.orig").replace("b/vllm/", ""),
    "edited copy": CLEAN.replace("b/vllm/engine.py", "/tmp/mine.py"),
    "wrong counts": CLEAN.replace(",7 ", ",9 ", 1),
    "bare @@": CLEAN.replace(CLEAN.splitlines()[2], "@@"),
    "no context": with_path("vllm/engine.py").split("@@")[0]
    + "@@ -22 +22 @@\n-    return 5\n+    return 55\n",
    "CRLF and BOM": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no final newline": CLEAN.rstrip("\n"),
    "unshipped hunks": toy.diff("docs/engine.py", "a\n", "b\n")
    + CLEAN
    + toy.diff("tests/test_engine.py", "TEST = 0\n", "TEST = 2\n")
    + toy.diff("setup.py", "SETUP = 1\n", "SETUP = 2\n")
    + toy.diff("Dockerfile", "a\n", "b\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_diff_gives_the_same_file_however_it_was_saved(project, form):
    project.import_text("fix.diff", SAVED[form])
    assert project.changed_files() == {"vllm/engine.py": PATCHED}
    assert ("Return more" in (project.patches / "fix.patch").read_text()) == (form == "mail")


def test_new_deleted_and_renamed_files_follow_the_diffs_prefix(project):
    text = with_path("a/engine.py") + toy.diff("extra/new.py", None, "NEW = 1\n")
    project.import_text("one.patch", text + toy.diff("vendored.py", "VENDORED = 1\n", None))
    rename = "diff --git a/x b/y\nrename from vllm/extra/new.py\nrename to vllm/newer.py\n"
    project.import_text("two.patch", rename)
    assert (project.patches / "series").read_text() == "one.patch\ntwo.patch\n"
    assert project.changed_files() == {
        "vllm/engine.py": PATCHED,
        "vllm/newer.py": "NEW = 1\n",
        "vllm/vendored.py": None,
    }


def test_sglangs_repository_paths(project):
    files = {"sglang/__init__.py": "", "sglang/srt/args.py": "A = 1\n"}
    wheel = toy.write_wheel(project.root, files, name="sglang")
    project.import_text(
        "x.patch", toy.diff("python/sglang/srt/args.py", "A = 1\n", "A = 2\n"), spec=wheel
    )
    assert "+++ b/python/sglang/srt/args.py" in (project.patches / "x.patch").read_text()
    assert toy.members(project.build(wheel))["sglang/srt/args.py"] == b"A = 2\n"


def test_the_series_keeps_its_comments_and_its_line_ends(project):
    project.write_series(first=toy.engine_diff("return 1\n", "return -1\n"))
    (project.patches / "series").write_bytes(b"# Mine.\r\nfirst.patch  # why\r\n# The end.")
    project.import_text("first.patch", CLEAN)
    expected = b"# Mine.\r\nfirst.patch  # why\r\nfirst-2.patch\r\n# The end.\r\n"
    assert (project.patches / "series").read_bytes() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (toy.diff("vllm/engine.py", PATCHED, toy.ENGINE), "is reversed"),
        (
            with_path("vllm/engine.py").split("@@")[0] + "@@\n \n+X = 1\n \n",
            "ambiguous: it fits at lines 3, 4, 7",
        ),
        (
            toy.diff("twin.py", "A = 1\n", "A = 2\n"),
            "ambiguous: its hunks fit vllm/a/twin.py, vllm/b/twin.py",
        ),
        (CLEAN.replace(" def step_5", " def other"), "hunk 1 does not match"),
        (with_path("a/usr/lib/python3/dist-packages/torch/engine.py"), "no such file"),
        (toy.diff("tests/test_engine.py", "TEST = 1\n", "TEST = 2\n"), "changes nothing"),
        (toy.engine_diff("return 5", "return ("), "invalid as Python"),
        (with_path("vllm/../../x.py"), "leaves the source tree"),
        ("Some notes.\n", "holds no unified diff"),
    ],
)
def test_a_diff_that_cannot_be_placed_names_the_cause(project, text, cause):
    toy.publish(
        project.index, changes=dict.fromkeys(["vllm/a/twin.py", "vllm/b/twin.py"], "A = 1\n")
    )
    assert cause in project.import_text("bad.patch", text, expect=1).stderr
    assert list(project.patches.iterdir()) == []
