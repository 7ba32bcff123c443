"""One more layer on a ROCm image."""

import tarfile

from support import images, rocm, toy

COMPILER = "triton/backends/amd/compiler.py"
PATCHES = {
    "": toy.engine_diff("return 5", "return 55"),
    "amd-aiter": toy.diff("aiter/__init__.py", rocm.AITER["aiter/__init__.py"], "ARCHS = []\n"),
    "triton": toy.diff(COMPILER, rocm.TRITON[COMPILER], "WARPS = 8\n"),
}


def write_base(project, wheels):
    files = {name: data for wheel in wheels for name, data in images.as_installed(wheel).items()}
    return images.write_layout(project.root / "base", images.system(), files)


def test_a_lane_patches_an_image_whose_torch_is_on_no_index(project, tools):
    toy.write_wheel(project.index, rocm.CUDA_TORCH, "torch", "2.13.0")
    base = write_base(project, rocm.publish(project.root, requires=["torch"]))
    project.run("pin", "mine", "oci:base")
    for package, text in PATCHES.items():
        (folder := project.patches / "mine" / package).mkdir(exist_ok=True)
        (folder / "fix.patch").write_text(text)
        (folder / "series").write_text("fix.patch\n")
    project.run("image", "mine", "--arch=gfx1151", "-o", "image")
    *theirs, ours = tools.described(image := project.root / "image")["Layers"]
    assert theirs == tools.described(base)["Layers"]
    with tarfile.open(image / "blobs/sha256" / ours[7:]) as layer:
        assert not [name for name in layer.getnames() if ".so" in name or "torch" in name]
    site = tools.unpack(image, project.root / "root") / images.SITE
    assert "return 55" in (site / "vllm/engine.py").read_text()
    assert (site / "aiter/__init__.py").read_text() == "ARCHS = []\n"
    assert (site / COMPILER).read_text() == "WARPS = 8\n"
    assert (site / "vllm/_C.abi3.so").read_bytes() == rocm.LIBRARY


def test_sglangs_image_is_judged_by_its_torch_and_its_kernels(project, tools):
    kernels = {"sgl_kernel/__init__.py": "", "sgl_kernel/a.so": rocm.library(rocm.bundle("gfx942"))}
    wheels = [
        toy.write_wheel(project.root, {"sglang/__init__.py": ""}, "sglang"),
        toy.write_wheel(project.root, rocm.torch_files("gfx942"), "torch", rocm.TORCH),
        toy.write_wheel(project.root, kernels, "sgl_kernel"),
    ]
    write_base(project, wheels)
    for arch, cause in (("sm120", "is built for ROCm"), ("gfx1201", "only for gfx942")):
        assert cause in project.run("image", "oci:base", "--arch", arch, expect=1).stderr
    project.run("image", "oci:base", "--arch=gfx942", "-o", "image")
    assert len(tools.described(project.root / "image")["Layers"]) == 3
