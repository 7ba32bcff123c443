"""Patching, adding, replacing and removing the packages of a lane's runtime."""

import subprocess

import pytest
from support import fatbins, toy

MODELS = "def load():\n    return 'stock'\n"


@pytest.fixture
def lane(project):
    toy.publish(project.index, requires=["transformers[tiny]<6", "torch", "spare"])
    for version in ("5.0", "6.0"):
        files = {"transformers/__init__.py": "", "transformers/models.py": MODELS}
        toy.write_wheel(project.index, files, "transformers", version, ['tiny; extra == "tiny"'])
    toy.write_wheel(
        project.index, {"torch/__init__.py": ""}, "torch", "2.0", ["triton==3.0", "spare"]
    )
    triton = {
        "triton/__init__.py": "",
        "triton/_C/libtriton.so": fatbins.library(["sm_80"]),
        "triton/backends/nvidia/driver.c": "// run\n",
        "triton/include/ir.h": "// built\n",
        "triton/fast.py": "FAST = 1\n",
        "triton/fast.cpython-312-x86_64-linux-gnu.so": "",
    }
    for version in ("3.0", "3.1"):
        toy.write_wheel(project.index, triton, "triton", version)
    for name in ("spare", "tiny"):
        toy.write_wheel(project.index, {f"{name}.py": "ONE = 1\n"}, name, "1.0")
    return toy.Lane(project)


def ask(python, code):
    return subprocess.check_output([python, "-I", "-c", code], text=True).strip()


def versions(project):
    return {pin["name"]: pin["version"] for pin in project.lock()["runtime"]}


def import_into(project, package, text, expect=0):
    (project.root / "fix.diff").write_text(text)
    return project.run("import", f"toy/{package}", "fix.diff", expect=expect)


def test_a_patched_transformers_and_a_plugin_are_in_effect(project, lane, server):
    entries = "[vllm.general_plugins]\nmine = plugin:NAME\n"
    files = {"plugin.py": "NAME = 'mine'\n", "plugin-1.0.dist-info/entry_points.txt": entries}
    plugin = toy.write_wheel(server.folder, files, "plugin", "1.0", ["vllm>=9"])
    project.run("pin", "toy", "toy", "--with", f"{server.with_login}/{plugin.name}")
    patched = MODELS.replace("stock", "patched")
    import_into(project, "transformers", toy.diff("src/transformers/models.py", MODELS, patched))
    assert "applies    transformers/fix.patch" in project.run("check", "toy").stdout
    server.stop()
    project.run("pin", "toy", "toy")
    python = project.install()
    code = (
        "import importlib.metadata as m, transformers.models as t\n"
        "print(t.load(), *(e.load() for e in m.entry_points(group='vllm.general_plugins')))"
    )
    assert ask(python, code) == "patched mine"
    assert project.lock()["packages"] == {"plugin": plugin.name}
    (engine,), (own,) = (project.root.glob(f"bundle/{n}-*") for n in ("vllm", "transformers"))
    assert toy.manifest(engine)["packages"] == {"plugin": "1.0"}
    assert [file["path"] for file in toy.manifest(own)["changed_files"]] == [
        "transformers/models.py"
    ]
    doctor = ("doctor", "--python", python, "--lane", "toy", "--json")
    assert "models.py" not in project.run(*doctor, expect=1).stdout
    next(python.parent.parent.rglob("transformers/models.py")).write_text(MODELS)
    assert "as upstream has it again" in project.run(*doctor, expect=1).stdout


def test_versions_that_others_forbid_and_a_removed_package_still_install(project, lane):
    stock = project.wheel("toy").name
    changes = ("--with", "triton==3.1", "--with", "transformers>=6", "--remove", "spare")
    assert "torch requires triton==3.0" in project.run("pin", "toy", "toy", *changes).stderr
    expected = {"tiny": "1.0", "torch": "2.0", "transformers": "6.0", "triton": "3.1"}
    assert versions(project) == expected
    assert project.wheel("toy").name != stock
    listed = "import importlib.metadata as m; print(*sorted(d.name for d in m.distributions()))"
    assert ask(project.install(), listed) == "tiny torch transformers triton vllm"
    toy.publish(project.index, "9.1", requires=["transformers[tiny]<6", "torch"])
    project.run("upgrade", "toy", "9.1")
    assert versions(project) == expected
    project.run("pin", "toy", "toy", "--reset", "triton", "--reset", "spare")
    assert versions(project) == expected | {"triton": "3.0", "spare": "1.0"}
    assert "loosened" not in project.lock()


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (("--remove", "absent"), 1, "has no absent to remove"),
        (("--with", "absent"), 1, "absent"),
        (("--with", "vllm==9.0"), 2, "the lane's own package"),
        (("--with", "a b"), 2, "write --with like"),
        (("--with", "git+file:///x@main"), 1, "pip wheel"),
        (("--reset", "spare"), 2, "no choice of its own"),
        (("--with", "triton==3.0", "--with", "triton==3.1"), 2, "names triton twice"),
        (("--with", "spare", "--reset", "spare"), 2, "both changed and reset"),
    ],
)
def test_a_bad_override_leaves_the_lane_unchanged(project, lane, words, code, cause):
    before = lane.files()
    assert cause in project.run("pin", "toy", "toy", *words, expect=code).stderr
    assert lane.files() == before


def test_a_wheel_for_another_cpu_is_refused(project, lane):
    plugin = toy.write_wheel(project.root, {}, "plugin", "1.0", cpu="aarch64")
    assert (
        "does not install on" in project.run("pin", "toy", "toy", "--with", plugin, expect=1).stderr
    )


@pytest.mark.parametrize(
    ("path", "before"),
    [
        ("python/triton/include/ir.h", "// built\n"),
        ("triton/fast.py", "FAST = 1\n"),
        ("lib/a.cpp", None),
    ],
)
def test_no_package_gets_a_binary_that_is_older_than_its_patch(project, lane, path, before):
    (folder := lane.patches / "triton").mkdir()
    (folder / "series").write_text("a.patch\n")
    (folder / "a.patch").write_text(toy.diff(path, before, "NEW = 2\n"))
    assert "would be older than the patch" in project.refusal("toy/triton")
    project.run("check", "toy", expect=1)


def test_what_a_package_compiles_when_it_runs_can_be_patched(project, lane):
    driver = "triton/backends/nvidia/driver.c"
    import_into(project, "triton", toy.diff(driver, "// run\n", "// faster\n"))
    import_into(project, "spare", toy.diff("spare.py", "ONE = 1\n", "ONE = 2\n"))
    files = toy.members(project.wheel("toy/triton"))
    assert files[driver] == b"// faster\n"
    assert fatbins.targets_in(files["triton/_C/libtriton.so"]) == ["sm_80"]
    assert toy.members(project.wheel("toy/spare"))["spare.py"] == b"ONE = 2\n"


def test_a_series_for_no_package_of_the_runtime_is_refused(project, lane):
    (folder := lane.patches / "old").mkdir()
    (folder / "series").write_text("")
    assert "has no old" in project.refusal("toy")
    assert "has no old" in project.run("check", "toy", expect=1).stderr
    (lane.patches / "series").write_text("# old\n")
    project.wheel("toy")
