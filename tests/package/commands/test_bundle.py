import json
import os
import subprocess
import sys

import pytest
from support import toy


@pytest.fixture
def lane(project):
    toy.publish(project.index, requires=["needed"])
    toy.write_wheel(project.index, {"needed.py": "VALUE = 1\n"}, "needed", "1.0")
    return toy.Lane(project, first=toy.engine_diff("return 1\n", "return 100\n"))


def bundle(project, *words, expect=0):
    return project.run(
        "bundle", *(words or ["toy"]), "--arch", "sm120", "-o", "my bundle", expect=expect
    )


def install(project, tool):
    """With an index in the settings that has every file, which a bundle must not fall back on."""
    command = [sys.executable, "-m", *tool.split(), "install", "--target", "site"]
    command += ["--python", sys.executable] * (tool != "pip")
    variables = {
        k: v for k, v in project.environment.items() if k not in ("PIP_NO_INDEX", "PIP_FIND_LINKS")
    }
    simple = project.root / "simple/needed"
    simple.mkdir(parents=True, exist_ok=True)
    for wheel in project.index.glob("needed-*"):
        (simple / wheel.name).write_bytes(wheel.read_bytes())
        (simple / "index.html").write_text(f'<a href="{wheel.name}">x</a>')
    variables |= dict.fromkeys(("PIP_INDEX_URL", "UV_INDEX_URL"), simple.parent.as_uri())
    return subprocess.run(
        [*command, "-r", "my bundle/requirements.txt"],
        cwd=project.root,
        env=variables,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("tool", ["pip", "uv pip"])
@pytest.mark.parametrize("damage", [None, "missing", "altered"])
def test_a_bundle_installs_only_when_it_is_whole(project, lane, tool, damage):
    bundle(project)
    (needed,) = project.root.glob("my bundle/needed-*")
    if damage:
        needed.unlink()
    if damage == "altered":
        toy.write_wheel(needed.parent, {"needed.py": "VALUE = 2\n"}, "needed", "1.0")
    result = install(project, tool)
    assert bool(result.returncode) == bool(damage), result.stderr
    if damage:
        assert "needed" in result.stderr
        assert not (project.root / "site/vllm").exists()
    else:
        assert "return 100" in (project.root / "site/vllm/engine.py").read_text()
        assert (project.root / "site/needed.py").read_text() == "VALUE = 1\n"


def test_an_edit_replaces_one_wheel_and_copies_no_other(project, lane):
    folder = project.root / "my bundle"
    bundle(project)
    (old,), (needed,) = folder.glob("vllm-*"), folder.glob("needed-*")
    before = needed.stat()
    mine = toy.write_wheel(folder, {}, "plugin", "1.0")
    project.write_series(first=toy.engine_diff("return 1\n", "return 200\n"))
    bundle(project)
    (new,) = folder.glob("vllm-*")
    assert new != old
    assert mine.exists()
    assert os.path.samestat(before, needed.stat())


def test_a_release_is_locked_for_its_bundle(project):
    project.write_series()
    bundle(project, "vllm==9.0", "--patches", "patches")
    assert install(project, "pip").returncode == 0


def test_a_failed_build_leaves_the_bundle_as_it_was(project, lane):
    bundle(project)
    before = {path: path.read_bytes() for path in project.root.glob("my bundle/*")}
    project.write_series(first=toy.diff("vllm/engine.py", "absent\n", "other\n"))
    bundle(project, expect=1)
    assert {path: path.read_bytes() for path in project.root.glob("my bundle/*")} == before


def test_the_users_own_requirements_are_not_overwritten(project, lane):
    own = project.root / "my bundle/requirements.txt"
    own.parent.mkdir()
    own.write_text("requests\n")
    assert "Give -o another folder" in bundle(project, expect=1).stderr
    assert own.read_text() == "requests\n"


def test_an_old_lock_with_an_sdist_builds_a_wheel_but_no_bundle(project, lane):
    path = project.root / "third_party/lanes/toy.json"
    fields = json.loads(path.read_text())
    fields["runtime"][0]["file"] = "needed-1.0.tar.gz"
    path.write_text(json.dumps(fields))
    assert b"return 100" in lane.built()["vllm/engine.py"]
    assert "enginekiln pin toy toy" in bundle(project, expect=1).stderr


def lane_with_shared_files(project, second, requires=()):
    """Return a lane in which `second` and `zbase` hold the same paths, with other contents."""
    toy.publish(project.index, requires=["zbase", second])
    for name, needs in (("zbase", ()), (second, requires)):
        files = {"shared/differs.py": name, "shared/same.py": "", f"shared/{name}.py": ""}
        toy.write_wheel(project.index, files | {"build_backend.py": name}, name, "1.0", needs)
    return toy.Lane(project, first=toy.engine_diff("return 1\n", "return 100\n"))


def owners_in_bundle(project):
    """Return the packages that hold each file outside the dist-info folders."""
    owners = {}
    for wheel in sorted(project.root.glob("my bundle/*.whl")):
        for name in toy.members(wheel):
            if name.startswith(("shared/", "build_")):
                owners.setdefault(name, []).append(wheel.name.partition("-")[0])
    return owners


@pytest.mark.parametrize("tool", ["pip", "uv pip"])
def test_a_file_that_wheels_share_is_left_to_the_one_that_goes_on_top(project, tool):
    lane_with_shared_files(project, "top", ["zbase"])
    bundle(project)
    tops = ("shared/differs.py", "shared/same.py", "shared/top.py", "build_backend.py")
    assert owners_in_bundle(project) == {"shared/zbase.py": ["zbase"]} | {n: ["top"] for n in tops}
    assert install(project, tool).returncode == 0
    assert (project.root / "site/shared/differs.py").read_text() == "top"


def test_wheels_that_share_a_file_with_no_rule_need_the_users_choice(project):
    lane_with_shared_files(project, "rival")
    refusal = bundle(project, expect=1).stderr
    assert "rival and zbase install different files" in refusal
    assert "shared/differs.py" in refusal
    project.run("pin", "toy", "toy", "--with", "zbase")
    bundle(project)
    assert owners_in_bundle(project)["shared/differs.py"] == ["zbase"]


def test_a_patch_to_a_file_that_another_wheel_replaces_is_refused(project):
    lane = lane_with_shared_files(project, "top", ["zbase"])
    (series := lane.patches / "zbase").mkdir()
    (series / "fix.patch").write_text(toy.diff("shared/same.py", "", "MINE = 1\n"))
    (series / "series").write_text("fix.patch\n")
    assert "Patch top instead" in bundle(project, expect=1).stderr
