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
def test_whole_files_become_a_diff(project, prefix):
    beside = {"README.md": "Hi\n", "install.sh": "cp\n", f"{prefix}engine.py.bak": "old\n"}
    result = overlay(
        project, {f"{prefix}engine.py": PATCHED, f"{prefix}new.py": "NEW = 1\n"} | beside
    )
    assert project.changed_files() == {"vllm/engine.py": PATCHED, "vllm/new.py": "NEW = 1\n"}
    assert "another release" not in result.stderr


def test_a_bare_name_goes_to_the_file_that_it_resembles(project):
    toy.publish(project.index, changes={"vllm/other/engine.py": "OTHER = 1\n" * 40})
    overlay(project, {"engine.py": PATCHED})
    assert project.changed_files() == {"vllm/engine.py": PATCHED}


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
