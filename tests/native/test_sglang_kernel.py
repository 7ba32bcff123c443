"""Patches to the C++ and CUDA of sglang-kernel, whose sources are a folder of SGLang's."""

import sys

import pytest
from support import images, toy
from support.sglang_kernel import SglangKernel

from enginekiln.gpu.nvidia import fatbin

HEADER, SCALE = "include/sgl_kernel_ops.h", "csrc/scale.cu"
TRIPLED = {SCALE: ("2 *", "3 *")}
NEW_OP = {
    HEADER: ("int norm();", "int norm();\nint seven();"),
    SCALE: ("int scale() { return 2", "int seven() { return 7; }\nint scale() { return 3"),
    "csrc/common_extension.cc": (
        "  return module",
        '  PyModule_AddIntConstant(module, "seven", seven());\n  return module',
    ),
}


@pytest.fixture
def kernels(release, upstream):
    return SglangKernel(release, upstream)


@pytest.fixture
def add(release, kernels, run):
    def import_diff(edits, expect=0):
        (release.root / "fix.diff").write_text(kernels.diff(edits))
        return run("import", "toy/sglang-kernel", "fix.diff", expect=expect)

    return import_diff


def pinned(project):
    return [pin["file"].removesuffix(".zip") for pin in project.lock().get("sources", [])]


def test_both_builds_get_a_new_op_and_keep_the_others(release, upstream, kernels, run, add):
    commit = kernels.publish("1.0", "0.4")
    run("pin", "toy", "sglang==1.0")
    add(NEW_OP)
    assert pinned(release)[0] == commit
    (release.root / "github").rename(release.root / "gone")
    run("build", "toy/sglang-kernel", "--arch=sm90", "-oout")
    (wheel,) = release.root.glob("out/*.whl")
    for name in ("libtorch.so", "libcuda.so.1"):  # A source with CUTLASS is linked with these.
        (release.root / name).write_bytes(upstream.link(["-xc", "/dev/null", "-xnone"]))
    python = ("env", f"LD_LIBRARY_PATH={release.root}", sys.executable)
    for build in (90, 100):
        folder = f"sgl_kernel/sm{build}"
        results = upstream.results(wheel, python, folder, "common_ops")
        assert results == {"scale": 3 * build, "norm": 3, "seven": 7}
        found = fatbin.containers(toy.members(wheel)[f"{folder}/common_ops.abi3.so"], folder)
        assert [str(image) for each in found for image in each.images] == ["sm_90a"]
    assert [each["way"] for each in toy.manifest(wheel)["rebuilt"]] == ["whole", "whole"]


def test_a_pull_request_for_both_packages_is_imported_on_each(release, kernels, run):
    kernels.publish("1.0", "0.4")
    run("pin", "toy", "sglang==1.0")
    # SGLang's own kernels, which it compiles at run time, have names like those of sglang-kernel.
    python = toy.diff(f"python/sglang/jit/{SCALE}", None, "// New.\n")
    (release.root / "fix.diff").write_text(python + kernels.diff(TRIPLED))
    for lane, other in (("toy", "sglang-kernel"), ("toy/sglang-kernel", "sglang")):
        assert f"belongs to {other}." in run("import", lane, "fix.diff", expect=1)
        run("import", lane, "fix.diff", "--force")
    assert "2 patches: 2 fit as they are" in run("check", "toy")


def test_the_lane_pins_the_sources_of_each_version(release, kernels, run):
    commit = kernels.publish("1.0", "0.4")
    run("pin", "toy", "sglang==1.0")
    (folder := release.patches / "toy/sglang-kernel").mkdir(parents=True)
    (folder / "mine.patch").write_text(kernels.diff(TRIPLED))
    assert "Run `enginekiln pin LANE LANE`" in run("check", "toy", expect=1)
    assert "compiled whole" in run("check", "sglang==1.0", "--patches=patches/toy")
    run("pin", "toy", "toy")
    assert pinned(release)[0] == commit
    commit = kernels.publish("1.1", "0.5")
    run("upgrade", "toy", "1.1")
    assert pinned(release)[0] == commit
    assert "common_ops_sm100_build is compiled whole" in run("check", "toy")


def test_a_work_tree_gets_the_sources_on_request(release, kernels, run):
    kernels.publish("1.0", "0.4")
    run("pin", "toy", "sglang==1.0")
    run("edit", "toy/sglang-kernel", "--sources")
    source = release.root / "worktrees/toy.sglang-kernel/sgl-kernel" / SCALE
    assert source.read_text() == kernels.files[SCALE]


def test_a_change_that_would_be_lost_is_refused(release, kernels, run, add):
    kernels.publish("1.0", "0.4")
    run("pin", "toy", "sglang==1.0")
    for edits, cause in (
        ({"csrc/mla.cc": ("1", "2")}, "goes into flashmla"),
        ({HEADER: ("int x", "long x")}, "goes into flashmla"),
        ({HEADER: ("once", "once\n#define call other")}, "goes into flashmla"),
        ({"csrc/limits.cuh": ("1", "2")}, "for one version of Python"),
        ({"CMakeLists.txt": ("STANDARD 17", "STANDARD 20")}, "c++20 for the whole project"),
        ({"CMakeLists.txt": ("v1.tar", "v2.tar")}, "fetch repo-triton in another way"),
        ({"CMakeLists.txt": ("NAME common_ops", "NAME ops")}, "under another name"),
    ):
        assert cause in add(TRIPLED | edits, expect=1)
    assert not pinned(release)


@pytest.mark.parametrize(
    ("wheel", "cause"),
    [
        ({"schema": "scale(Tensor x) -> Tensor"}, "its op scale differs"),
        ({"more": {"sgl_kernel/later.py": ""}}, "its sgl_kernel/later.py differs"),
        ({"more": {"sgl_kernel/version.py": "mine"}}, "no commit of"),
    ],
)
def test_a_wheel_from_other_sources_takes_no_cuda_patch(kernels, run, add, wheel, cause):
    kernels.publish("1.0", "0.4", **wheel)
    run("pin", "toy", "sglang==1.0")
    assert cause in add(TRIPLED, expect=1)


def test_an_images_own_copy_takes_no_cuda_patch(release, kernels, run, add):
    kernels.publish("1.0", "0.4")
    layers = map(images.as_installed, release.index.glob("sglang*.whl"))
    images.write_layout(release.root / "base", images.system(), *layers)
    (folder := release.patches / "sglang-kernel").mkdir()
    (folder / "mine.patch").write_text(kernels.diff(TRIPLED))
    said = run("image", "oci:base", "--patches=patches", "--arch=sm90", "-oout", expect=1)
    assert "not upstream's release" in said
    run("pin", "toy", "oci:base")
    add(TRIPLED)
    assert "--with sglang-kernel==VERSION" in run("image", "toy", "--arch=sm90", "-oout", expect=1)
