"""Where each file of a patch ends up."""

import email
import json

import pytest
from support import fatbins, toy
from support.runfiles import install

EDIT = toy.engine_diff("return 5", "return 55")
LISTS = {
    "requirements/cuda.txt": "-r common.txt\n--extra-index-url x\nunindexed==1\n",
    "requirements/common.txt": "kept\nmoved >= 1  # why\ngone\n",
    "requirements/test.txt": "pytest\n",
}
NEEDS = ["kept", "moved>=1", "gone", "gone-not", 'gone; extra == "more"']


def test_hunks_that_no_binary_holds_are_left_out_and_named(project):
    toy.publish(project.index, sdist_only={"csrc/cpu/a.cpp": "a\n", "CMakeLists.txt": "\n"})
    unheld = {"csrc/cpu/a.cpp": "a\n", "tests/test_engine.py": "TEST = 1\n"}
    project.write_series(fix=EDIT + "".join(toy.diff(p, text, "b\n") for p, text in unheld.items()))
    for spec in ("vllm==9.0", project.upstream):
        checked = json.loads(project.run("check", spec, "--patches=patches", "--json").stdout)
        assert list(checked["patches"][0]["left_out"]) == list(unheld)
        said = project.run("build", spec, "--patches=patches", "--arch=sm120", "-o", "out").stderr
        assert all(f"{path} is left out" in said for path in unheld)
    assert list(project.changed_files()) == ["vllm/engine.py"]


def test_files_beside_the_package_are_installed_there(project, tmp_path):
    project.write_series(hook=toy.diff("site-packages/hook.pth", None, "import os\n"))
    assert (install(project.build(), tmp_path / "site") / "hook.pth").read_text() == "import os\n"


def requiring(project, **changed):
    toy.publish(project.index, requires=NEEDS, sdist_only=LISTS)
    paths = {f"requirements/{name}.txt": text for name, text in changed.items()}
    return EDIT + "".join(toy.diff(path, LISTS[path], text) for path, text in paths.items())


def test_changed_requirements_reach_the_metadata(project):
    common, cuda = "kept\nmoved >= 2\nNew_One[x] ~= 1.2\n", "-r common.txt\nunindexed==2\n"
    project.write_series(fix=requiring(project, common=common, cuda=cuda, test="other\n"))
    metadata = next(v for k, v in toy.members(project.build()).items() if k.endswith("METADATA"))
    expected = {"kept", "moved>=2", "New_One[x]~=1.2", "gone-not", 'gone; extra == "more"'}
    assert set(email.message_from_bytes(metadata).get_all("Requires-Dist")) == expected


@pytest.mark.parametrize(
    ("text", "cause"), [("a b c\n", "no requirement"), ("-r x\n", "not there")]
)
def test_a_bad_requirement_is_refused(project, text, cause):
    project.write_series(fix=requiring(project, common=text))
    assert cause in project.build_error()


def test_a_bundle_needs_a_lock_that_meets_the_patched_requirements(project):
    for name, version in [("kept", 1), ("moved", 1), ("gone", 1), ("gone_not", 1), ("added", 1)]:
        toy.write_wheel(project.index, {}, name, version)
    toy.Lane(project, fix=requiring(project, common="kept\nmoved>=1\ngone\nadded\n"))
    bundle = ("bundle", "toy", "--arch=sm120", "-o", "bundle")
    assert "`enginekiln pin toy toy`" in project.run(*bundle, expect=1).stderr
    project.run("pin", "toy", "toy")
    project.run(*bundle)
    assert list(project.root.glob("bundle/added-1-*.whl"))


def test_a_release_whose_general_kernels_miss_the_gpu_is_refused(project):
    library = fatbins.library(["sm_80", "sm_89", "sm_90"], ["sm_80", "compute_80"])
    wheel = toy.write_wheel(project.root, toy.PACKAGE | {"vllm/_C.abi3.so": library})
    project.write_series(fix=EDIT)
    assert "no GPU code for sm120" in project.build_error(wheel)
    assert project.build(wheel, "sm86").is_file()
