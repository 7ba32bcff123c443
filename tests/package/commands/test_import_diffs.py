"""Tests the import of diffs as people save them. Each expected file is written out in full."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy

from enginekiln.importer import draft_series
from enginekiln.importer.hunks import place_hunks
from enginekiln.patches.diff_reader import read_diff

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
    "notes": CLEAN + "\n- Tested on one card.\n  It works.\n--enforce-eager is not needed.\n",
    "notes right below": CLEAN + "- Tested.\n",
    "notes under a rule": CLEAN + "\n-----\nNotes\n- Tested.\n+ Faster.\n",
    "notes after wrong counts": CLEAN.replace(",7 ", ",9 ", 1) + "\nNotes:\n- Tested.\n",
    "unshipped hunks": toy.diff("docs/engine.py", "a\n", "b\n")
    + CLEAN
    + toy.diff("tests/test_engine.py", "TEST = 0\n", "TEST = 2\n")
    + toy.diff("setup.py", "SETUP = 1\n", "SETUP = 2\n")
    + toy.diff("Dockerfile", "a\n", "b\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_diff_gives_the_same_file_however_it_was_saved(importer, form):
    said = importer.text("fix.diff", SAVED[form])
    assert ("Return more" in (importer.patches / "fix.patch").read_text()) == (form == "mail")
    assert ("warning" in said) == (form == "unshipped hunks")
    assert importer.changes() == {"vllm/engine.py": PATCHED}


def test_notes_that_start_with_a_dash_do_not_change_a_build(project):
    project.write_series(fix=SAVED["notes"])
    assert project.changed_files() == {"vllm/engine.py": PATCHED}


def test_a_removed_line_beyond_the_counts_is_not_taken_for_a_note(importer):
    importer.release({"vllm/a.txt": "top\n one\n two\n"})
    importer.text("fix.diff", toy.diff("vllm/a.txt", "top\n one\n", "top\n") + "- two\n")
    assert importer.changes() == {"vllm/a.txt": "top\n"}


@pytest.mark.parametrize("prefix", ["", "opt/engine/"])
def test_a_sitecustomize_beside_the_package_is_installed_there(importer, prefix):
    added = {"sitecustomize.py": "import hook\n", "hook.py": "HOOK = 1\n"}
    text = "".join(toy.diff(prefix + name, None, code) for name, code in added.items())
    importer.text("fix.diff", text + with_path(f"a/{prefix}vllm/engine.py"))
    beside = {f"site-packages/{name}": code for name, code in added.items()}
    assert importer.changes() == {"vllm/engine.py": PATCHED, **beside}


def test_a_diff_that_also_changes_another_package_must_be_forced(importer):
    text = CLEAN + toy.diff("site-packages/flashinfer/a.py", "A = 1\n", "A = 2\n")
    assert "belongs to flashinfer" in importer.text("fix.diff", text, expect=1)
    importer.run("fix.diff", "--force")
    assert importer.changes() == {"vllm/engine.py": PATCHED}


def test_fuzz_is_reported_and_the_stored_patch_is_exact(importer):
    old = toy.ENGINE.replace("return 4", "return 40").replace("def step_6", "def step_60")
    said = importer.text("fix.diff", toy.engine_diff("def step_5()", "def step_5(x)", old))
    assert "hunk 1 fits at line 19 only with fuzz 1" in said
    assert "warning" not in said
    assert importer.changes() == {"vllm/engine.py": toy.ENGINE.replace("step_5()", "step_5(x)")}


def test_fuzz_does_not_add_lines_a_second_time_elsewhere(importer):
    before, after = (
        "".join(f"{n} = 1\n" for n in names) for names in ("ABCDEFXCDY", "ABCGDEFXCDY")
    )
    importer.release({"vllm/a.py": after})
    assert "have it already" in importer.text(
        "x.diff", toy.diff("vllm/a.py", before, after), expect=1
    )


@pytest.mark.parametrize(("stated", "chosen"), [(1, 0), (7, 0), (11, 1), (14, 1), (90, 1)])
def test_repeated_context_goes_to_the_nearer_place_as_in_git(importer, stated, chosen):
    block, between = "A = 1\nB = 1\nC = 1\nD = 1\n", "X = 1\n" * 16
    importer.release({"vllm/a.py": block + between + block})
    hunk = f"@@ -{stated},4 +{stated},5 @@\n A = 1\n B = 1\n+NEW = 1\n C = 1\n D = 1\n"
    importer.text("fix.diff", f"--- a/vllm/a.py\n+++ b/vllm/a.py\n{hunk}")
    blocks = [block, block]
    blocks[chosen] = block.replace("C", "NEW = 1\nC")
    assert importer.changes() == {"vllm/a.py": between.join(blocks)}
    (importer.root / "fix.diff").rename(importer.patches / "raw.patch")
    (importer.patches / "series").write_text("raw.patch")
    assert importer.changes() == {"vllm/a.py": between.join(blocks)}


@given(st.data())
def test_hunks_find_their_lines_in_a_file_that_has_moved(data):
    lines = [f"line {n}\n" for n in range(40)]
    edits = data.draw(st.sets(st.sampled_from(lines[::9]), min_size=1))
    stale = data.draw(st.sets(st.sampled_from(lines[3::9] + lines[6::9])))
    above = data.draw(st.integers(0, 30))

    def edited(text):
        return [f"new {line}" if line in edits else line for line in text]

    (diff,) = read_diff(toy.diff("a", "".join(lines), "".join(edited(lines))).encode(), "a").files
    moved = ["above\n"] * above + ["other\n" if line in stale else line for line in lines]
    assert place_hunks("a", moved, diff.hunks, may_fuzz=True).lines == edited(moved)


def test_a_diff_that_is_cut_off_anywhere_in_a_hunk_is_refused(importer):
    first = toy.engine_diff("def step_5()", "def step_5(size=4096)")
    whole = first + toy.diff("vllm/vendored.py", "VENDORED = 1\n", "VENDORED = 2\n")
    # From there on only blank context is missing, as after an editor has stripped it.
    for end in range(first.index("@@") + 1, len(first.rstrip()), 3):
        importer.text("cut.diff", whole[:end], expect=1)


def test_commits_to_one_file_apply_in_order(importer):
    second = toy.engine_diff("return 55", "return 555", PATCHED)
    importer.text("two.mbox", f"{MAIL}{CLEAN}-- \n2.39.5\n\n{MAIL}{second}-- \n2.39.5\n")
    assert importer.changes() == {"vllm/engine.py": toy.ENGINE.replace("return 5", "return 555")}


def test_new_files_beside_the_package_reach_site_packages(importer):
    text = toy.diff("usr/lib/python3/dist-packages/hook.py", None, "ON = 1\n")
    importer.text("hook.diff", text + toy.diff("hook.pth", None, "import hook\n"))
    assert importer.changes() == {
        "site-packages/hook.py": "ON = 1\n",
        "site-packages/hook.pth": "import hook\n",
    }


def test_changes_to_requirements_reach_the_wheel(project):
    listed = {"requirements/cuda.txt": "numpy==1.0\n"}
    toy.publish(project.index, requires=["numpy==1.0"], sdist_only=listed)
    project.import_text("x.diff", toy.diff("requirements/cuda.txt", "numpy==1.0\n", "numpy==2.0\n"))
    (metadata,) = (v for k, v in toy.members(project.build()).items() if k.endswith("/METADATA"))
    assert b"Requires-Dist: numpy==2.0\n" in metadata


def test_a_stored_patch_that_gives_other_files_is_refused(importer, monkeypatch):
    whole = draft_series.diff_files
    monkeypatch.setattr(draft_series, "diff_files", lambda *a: whole(*a).replace(b"55", b"56"))
    assert "cannot hold what fix.diff does to vllm/engine.py" in importer.text(
        "fix.diff", CLEAN, expect=1
    )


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


def test_sglangs_repository_paths_map_to_its_package(project):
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
def test_a_diff_that_cannot_be_placed_names_the_cause(importer, text, cause):
    importer.release(dict.fromkeys(["vllm/a/twin.py", "vllm/b/twin.py"], "A = 1\n"))
    assert cause in importer.text("bad.patch", text, expect=1)
