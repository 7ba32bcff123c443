"""Tests the import of overlays: folders of whole files that are copied over the package."""

import pytest
from support import toy

PATCHED = toy.ENGINE.replace("return 5", "return 55")


def overlay(project, files, *options, expect=0):
    for name, text in files.items():
        path = project.root / "overlay" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return project.run(
        "import", "vllm==9.0", "overlay", "--patches", "patches", *options, expect=expect
    )


@pytest.mark.parametrize("prefix", ["", "vllm/", "usr/local/lib/python3.12/dist-packages/vllm/"])
def test_whole_files_become_a_diff(importer, prefix):
    beside = {"README.md": "Hi\n", "install.sh": "cp\n", f"{prefix}engine.py.bak": "old\n"}
    files = {f"{prefix}engine.py": PATCHED, f"{prefix}new.py": "NEW = 1\n"}
    importer.write(files | beside | {f"{prefix}.env": "secret"}, "overlay")
    said = importer.run("overlay")
    assert importer.changes() == {"vllm/engine.py": PATCHED, "vllm/new.py": "NEW = 1\n"}
    assert [name for name in [*beside, ".env"] if name not in said] == []
    assert "another release" not in said


@pytest.mark.parametrize("folder", ["vllm", "overlay"])
def test_the_overlays_readme_does_not_replace_the_packages(importer, folder):
    importer.release({"vllm/README.md": "The engine\n", "vllm/NOTES.md": "One\nTwo\n"})
    edits = {"engine.py": PATCHED, "NOTES.md": "One\nTwo\nThree\n"}
    importer.write(edits | {"README.md": "How to copy these\n"}, folder)
    assert "stay out of the patch: README.md" in importer.run(folder)
    assert importer.changes() == {f"vllm/{name}": text for name, text in edits.items()}


LOADER = "".join(f"LOAD_{n} = {n}\n" for n in range(20))
NAMESAKES = {"vllm/models/registry.py": toy.ENGINE, "vllm/lora/loader.py": LOADER}


@pytest.mark.parametrize("loader", ["MINE = 1\n", LOADER + "MINE = 1\n"])
@pytest.mark.parametrize(
    ("folder", "inside", "new"),
    [
        ("overlay", "models/", "models/loader.py"),
        ("overlay", "files/models/", "files/models/loader.py"),
        ("overlay", "models/", "loader.py"),
        ("overlay", "models/", "extra/loader.py"),
        ("models", "", "loader.py"),
    ],
)
def test_a_new_file_does_not_replace_an_unrelated_file_of_its_name(
    importer, folder, inside, new, loader
):
    importer.release(NAMESAKES)
    importer.write({f"{inside}registry.py": PATCHED, new: loader}, folder)
    importer.run(folder)
    place = f"models/{new}" if folder == "models" else new.removeprefix("files/")
    assert importer.changes() == {"vllm/models/registry.py": PATCHED, f"vllm/{place}": loader}


def test_a_lone_new_file_goes_to_its_folder_or_is_refused(importer):
    importer.release(NAMESAKES)
    importer.write({"one/models/loader.py": LOADER, "two/loader.py": "MINE = 1\n"})
    assert "is ambiguous" in importer.run("two", expect=1)
    importer.run("one")
    assert importer.changes() == {"vllm/models/loader.py": LOADER}


def test_tuned_configurations_join_those_that_are_named_alike(importer):
    importer.release({"vllm/moe/E=8,N=64,device=A.json": "{}\n", "vllm/fp8/N=4,K=8.json": "{}\n"})
    tuned = {"E=4,N=32,device=B.json": "[1]\n", "N=2,K=2.json": "[2]\n"}
    importer.write(tuned | {"README.md": "Hi\n"}, "tuned")
    assert "warning" not in importer.run("tuned")
    assert importer.changes() == {
        "vllm/moe/E=4,N=32,device=B.json": "[1]\n",
        "vllm/fp8/N=2,K=2.json": "[2]\n",
    }
    importer.release({"vllm/v1/N=4,K=8.json": "{}\n", "vllm/v2/N=4,K=8.json": "{}\n"})
    importer.write({"two/N=2,K=2.json": "{}\n"})
    assert "is ambiguous" in importer.run("two", expect=1)


def test_bare_names_go_to_the_files_that_they_resemble(importer):
    importer.release(NAMESAKES | {"vllm/other/engine.py": "OTHER = 1\n" * 40})
    importer.write({"engine.py": PATCHED, "loader.py": LOADER + "X = 1\n"}, "overlay")
    assert "loader.py goes to vllm/lora/loader.py" in importer.run("overlay")
    assert importer.changes() == {
        "vllm/engine.py": PATCHED,
        "vllm/lora/loader.py": LOADER + "X = 1\n",
    }


def test_links_odd_suffixes_and_a_pth_file_are_kept(importer):
    odd = dict.fromkeys(["tiles.cuh.inc", "a.py.tmpl", "run.sh", "x.md", "old_ops.h_v2"], "X\r\n")
    importer.write(odd, "overlay/vllm/ops")
    hook = {"hook.pth": "import hook\n", "hook.py": "ON = 1\n"}
    importer.write(hook | {"apply.py": "pass\n"}, "overlay")
    importer.write({"tables/a.json": "{}\n", ".ssh/config": "secret"}, "common")
    links = {
        "tables": "../../common/tables",
        "alias.py": "engine.py",
        "key": "../../common/.ssh/config",
    }
    for name, target in links.items():
        (importer.root / "overlay/vllm" / name).symlink_to(target)
    said = importer.run("overlay")
    assert "left out: apply.py" in said
    assert "left out: vllm/key" in said
    assert importer.changes() == {
        **{f"vllm/ops/{name}": text for name, text in odd.items()},
        **{f"site-packages/{name}": text for name, text in hook.items()},
        "vllm/tables/a.json": "{}\n",
        "vllm/alias.py": toy.ENGINE,
    }


@pytest.mark.parametrize(("target", "cause"), [("gone.py", "not there"), ("..", "folder above")])
def test_a_link_that_cannot_be_copied_is_refused(importer, target, cause):
    importer.write({"overlay/vllm/engine.py": PATCHED})
    (importer.root / "overlay/vllm/link").symlink_to(target)
    assert cause in importer.run("overlay", expect=1)


def test_an_overlay_of_a_release_seen_before_is_refused(project):
    older = toy.ENGINE.replace("return 9", "return 8 + 1")
    toy.publish(project.index, "8.0", {"vllm/engine.py": older})
    project.run("pin", "old", "vllm==8.0")
    files = {"vllm/engine.py": older.replace("return 5", "return 55")}
    assert "differs from vllm 8.0 in 2 lines" in overlay(project, files, expect=1).stderr
    assert list(project.patches.iterdir()) == []
    assert "may be made for another release" in overlay(project, files, "--force").stderr


def test_an_overlay_of_an_unknown_release_is_flagged_by_what_it_needs_and_drops(project):
    needy = {"vllm/engine.py": "from vllm.vendored import GONE\n" + PATCHED}
    assert "imports vllm.vendored.GONE" in overlay(project, needy, expect=1).stderr
    shorter = {"vllm/engine.py": PATCHED.replace("def step_11():\n    return 11\n", "")}
    assert "another release: vllm/engine.py removes step_11" in overlay(project, shorter).stderr


def test_a_folder_with_a_script_and_its_diffs_is_one_patch(importer):
    script = 'cd "$(dirname "$0")"\nfor f in *.diff; do patch -p1 -d "$SITE_PACKAGES" <"$f"; done\n'
    diffs = {f"{n}.diff": toy.engine_diff(f"return {n}\n", f"return {n}{n}\n") for n in (2, 7)}
    importer.write(diffs | {"apply.sh": script, "other.sh": "cat 2.diff\n"}, "fix-steps")
    assert "several scripts for its diffs: apply.sh, other.sh" in importer.run(
        "fix-steps", expect=1
    )
    importer.write({"other.sh": 'bash "$(dirname "$0")/apply.sh"\n'}, "fix-steps")
    importer.run("fix-steps", "--env", "SITE_PACKAGES={site}")
    assert (importer.patches / "series").read_text() == "fix-steps.patch\n"
    expected = toy.ENGINE.replace("return 2\n", "return 22\n").replace("return 7\n", "return 77\n")
    assert importer.changes() == {"vllm/engine.py": expected}
