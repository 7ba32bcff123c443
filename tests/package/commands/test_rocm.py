"""Wheels, locks and bundles for AMD GPUs, and the commands that must choose a vendor."""

import json
import shutil
import subprocess
import sys
import venv

import pytest
from support import fatbins, rocm, toy
from support.file_server import FileServer
from support.runfiles import install

FIX = toy.engine_diff("return 5", "return 55")
SGLANG = {"sglang/__init__.py": "A = 1\n"}


@pytest.fixture
def index(project):
    """ROCm's index. The user's usual one has CUDA's builds, with the same or later versions."""
    served = FileServer(project.root / "rocm", is_private=False)
    served.wheels, served.simple = rocm.publish(served.folder), f"{served.url}/simple"
    usual = FileServer(project.index, is_private=False)
    toy.write_wheel(project.index, rocm.CUDA_TORCH, "torch", "2.9.1")
    toy.write_wheel(project.index, rocm.CUDA_TORCH, "torch", "2.13.0")
    toy.write_wheel(project.index, {"triton/__init__.py": "CUDA = 1\n"}, "triton", "3.5.0")
    del project.environment["PIP_NO_INDEX"], project.environment["PIP_FIND_LINKS"]
    project.environment["PIP_INDEX_URL"] = f"{usual.url}/simple"
    yield served
    served.stop()
    usual.stop()


def write_patch(project, folder, path, before, after):
    (folder := project.patches / folder).mkdir(parents=True, exist_ok=True)
    (folder / "fix.patch").write_text(toy.diff(path, before, after))
    (folder / "series").write_text("fix.patch\n")


def locked(project, name="mine"):
    return {pin["name"]: pin for pin in project.lock(name)["runtime"]}


def test_a_wheel_gets_python_and_data_patches_and_keeps_its_libraries(command, project):
    base = rocm.publish(project.index)[0]
    project.write_series(fix=FIX, data=toy.diff("vllm/tuned.json", '{"M": 1}\n', '{"M": 2}\n'))
    built = project.root / command("build", base, "--patches=patches", "--arch=gfx1201", "-q")[:-1]
    assert built.name.startswith("vllm-9.0+rocm721.gfx1201.p")
    files = toy.members(built)
    assert b"return 55" in files["vllm/engine.py"]
    assert (files["vllm/tuned.json"], files["vllm/_C.abi3.so"]) == (b'{"M": 2}\n', rocm.LIBRARY)
    assert "gfx1151 gfx1201" in command("build", base, "--arch=gfx1100", expect=1)
    assert "two vendors" in command("build", base, "--arch=gfx1201,sm120", expect=2)
    assert "nothing is compiled" in command(
        "build", base, "--arch=gfx1201", "--compile-extensions", expect=2
    )


@pytest.mark.parametrize("version", [rocm.VERSION, "9.1"])
@pytest.mark.parametrize(
    "path", ["csrc/rocm/cpu_thrust.cu", "csrc/norm.cu", "CMakeLists.txt", "requirements/rocm.txt"]
)
def test_a_change_that_cannot_reach_the_wheel_is_refused(command, project, version, path):
    base = toy.write_wheel(project.index, rocm.VLLM, version=version)
    project.write_series(fix=FIX + toy.diff(path, "old\n", "new\n"))
    cause = "does not read for ROCm" if "requirements" in path else "compiles no HIP"
    for words in (["check"], ["build", "--arch=gfx1201"]):
        said = " ".join(command(*words, base, "--patches=patches", expect=1).split())
        assert path in said
        assert cause in said


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("csrc/rocm/attention.cu", "compiles no HIP"),
        ("requirements/rocm.txt", "does not read for ROCm"),
        ("requirements/cuda.txt", ""),
    ],
)
def test_a_fork_on_rocm_binaries(command, project, path, cause):
    sources = {"CMakeLists.txt": "", "requirements/cuda.txt": "", "requirements/rocm.txt": ""}
    toy.publish(project.index, sdist_only=sources)
    for name, text in (toy.PACKAGE | toy.SDIST_ONLY | sources | {path: "torch==3\n"}).items():
        (file := project.root / "fork" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    base = toy.write_wheel(project.root, rocm.VLLM, version=rocm.VERSION)
    said = command("build", "fork", "--binaries", base, "--arch=gfx1201", expect=int(bool(cause)))
    assert cause in said
    assert len(wheels := list(project.root.glob("dist/*"))) == (not cause)
    assert not any(b"torch==3" in data for each in wheels for data in toy.members(each).values())


def test_a_base_for_the_other_vendor_is_refused(command, project):
    def refusal(base, arch):
        return command("build", base, "--arch", arch, expect=1)

    assert "built for CUDA, and has no GPU code for gfx1201" in refusal("vllm==9.0", "gfx1201")
    for version in (rocm.VERSION, "9.1"):
        base = toy.write_wheel(project.root, rocm.VLLM, version=version)
        assert "built for ROCm, and has no GPU code for sm120" in refusal(base, "sm120")
    base = toy.write_wheel(project.root, SGLANG, "sglang", requires=["cuda-python"])
    assert "Name a base for ROCm" in refusal(base, "gfx1201")
    renamed = {"sgl_kernel/ops.so": rocm.LIBRARY}
    base = toy.write_wheel(project.root, renamed, "sglang_kernel_radeon")
    assert "no GPU code for gfx942" in refusal(base, "gfx942")
    assert not list(project.root.glob("dist/*"))
    # Triton has a library with NVIDIA's code, and serves both vendors.
    both = toy.write_wheel(project.root, {"triton/cupti.so": fatbins.library(["sm_90"])}, "triton")
    command("build", both, "--arch=gfx1201")
    command("build", toy.write_wheel(project.root, SGLANG, "sglang", rocm.VERSION), "--arch=sm120")
    base = toy.write_wheel(project.root, SGLANG, "sglang", "9.1+rocm721", requires=["torch"])
    assert "is built for ROCm" in refusal(base, "sm120")


def test_a_lane_takes_its_indexs_builds_and_patches_them(project, index):
    project.run("pin", "mine", "vllm==9.0", "--index", index.simple)
    assert project.lock("mine")["vendor"] == "amd"
    assert {pin["location"] for pin in locked(project).values()} == {index.simple}
    write_patch(project, "mine", "vllm/engine.py", toy.ENGINE, toy.ENGINE + "MINE = 1\n")
    write_patch(project, "mine/amd-aiter", "aiter/configs/tuned.csv", "M,N\n1,2\n", "M,N\n3,4\n")
    compiler = "triton/backends/amd/compiler.py"
    write_patch(project, "mine/triton", compiler, "WARPS = 4\n", "WARPS = 8\n")
    project.run("bundle", "mine", "--arch=gfx1201", "-o", "bundle")
    venv.create(project.root / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-index"]
    subprocess.run([*pip, "-r", "bundle/requirements.txt"], cwd=project.root, check=True)
    (site,) = project.root.glob("env/lib/*/site-packages")
    assert (site / "aiter/configs/tuned.csv").read_text() == "M,N\n3,4\n"
    assert (site / compiler).read_text() == "WARPS = 8\n"
    assert (site / "vllm/engine.py").read_text().endswith("MINE = 1\n")
    assert "'7.2.1'" in (site / "torch/version.py").read_text()
    assert "mine is built for ROCm" in project.refusal("mine")
    for path in (name for name in rocm.AITER if "csrc" in name):
        write_patch(project, "mine/amd-aiter", path, rocm.AITER[path], "// mine\n")
        assert "cannot compile" in project.run("bundle", "mine", "--arch=gfx1201", expect=1).stderr


def test_an_engine_with_no_gpu_code_is_for_the_torch_of_its_index(project, index):
    for version in ("2.8.0+rocm6.4", "2.9.0+rocm6.4", "2.10.0+rocm7.0"):
        toy.write_wheel(index.folder, rocm.torch_files(), "torch", version)
    index.wheels[1].unlink()
    toy.write_wheel(project.index, SGLANG, "sglang", requires=["torch<2.10"])
    project.run("pin", "mine", "sglang==9.0", "--index", index.simple)
    assert locked(project)["torch"]["version"] == "2.9.0+rocm6.4"
    write_patch(project, "mine", "sglang/__init__.py", "A = 1\n", "A = 2\n")
    assert b"A = 2" in toy.members(project.wheel("mine", arch="gfx942"))["sglang/__init__.py"]


@pytest.mark.parametrize(
    ("name", "version", "files", "cause"),
    [
        ("torch", "2.13.0", rocm.CUDA_TORCH, "is not built for ROCm"),
        ("nvidia_cublas", "13.0", {"nvidia/cublas.so": ""}, "is for CUDA"),
        ("plugin", "1.0+cu130", {"plugin.py": ""}, "is for CUDA"),
        ("torchvision", "0.24", {"torchvision/_C.so": fatbins.library(["sm_90"])}, "is for CUDA"),
    ],
)
def test_a_rocm_lock_has_no_cuda_build(command, project, name, version, files, cause):
    toy.write_wheel(project.index, files, name, version)
    base = toy.write_wheel(project.root, rocm.VLLM, version=rocm.VERSION, requires=[name])
    assert cause in command("pin", "mine", base, expect=1)
    assert not list(project.root.glob("third_party/**/*.json"))


def test_a_cuda_lock_has_no_rocm_build_and_names_no_vendor(command, project):
    command("pin", "mine", "vllm==9.0")
    before = project.lock("mine")
    assert "vendor" not in before
    torch = toy.write_wheel(project.root, rocm.torch_files(), "torch", "2.9.1+rocm7.2")
    kernels = toy.write_wheel(project.root, {"sgl_kernel/ops.so": rocm.LIBRARY}, "sglang_kernel")
    for wheel in (torch, kernels):
        assert "is for ROCm" in command("pin", "mine", "mine", "--with", wheel, expect=1)
    assert project.lock("mine") == before
    (project.root / "third_party/lanes/mine.json").write_text(json.dumps(before | {"vendor": "x"}))
    assert "'vendor' is none of" in command("build", "mine", "--arch=sm120", expect=1)


def test_an_install_is_locked_with_its_own_rocm_builds(command, project):
    toy.write_wheel(project.index, rocm.CUDA_TORCH, "torch", "2.13.0")
    for wheel in rocm.publish(project.root, requires=["torch"]):
        install(wheel, project.root / "site")
    command("pin", "mine", "env:site")
    pins = {name: (pin["version"], pin["origin"]) for name, pin in locked(project).items()}
    assert pins == {
        "amd-aiter": ("0.1", "env"),
        "torch": (rocm.TORCH, "env"),
        "triton": ("3.5.0", "env"),
    }
    command("bundle", "mine", "--arch=gfx1151", "-o", "bundle")
    (wheel,) = project.root.glob("bundle/**/vllm-*.whl")
    assert toy.members(wheel)["vllm/_C.abi3.so"] == rocm.LIBRARY


def test_with_no_arch_the_gpus_are_those_of_the_bases_vendor(project):
    base = rocm.publish(project.root)[0]
    project.write_series(fix=FIX)

    def built_for(spec, amd, nvidia=(), expect=0):
        return rocm.run(project, amd, "build", spec, nvidia=nvidia, expect=expect)

    assert "+sm120.stock" in built_for("vllm==9.0", ["gfx1036"], [120])
    assert "no GPU for that is visible" in built_for("vllm==9.0", ["gfx1036"], expect=2)
    assert "rocm721.gfx1201.stock" in built_for(base, ["gfx1036", "gfx1201"], [120])
    assert "rocm721.gfx1151.stock" in built_for(base, ["gfx1151"])
    command = "--patches=patches", "--", "sh", "-c", 'echo "$0"; exit 1', "{wheel}"
    assert "+sm120." in rocm.run(project, ["gfx1036"], "bisect", "vllm==9.0", *command, expect=1)
    assert ".gfx1201." in rocm.run(project, [], "bisect", base, *command, nvidia=[120], expect=1)
    rocm.run(project, ["gfx1036"], "init", "new", "vllm==9.0")
    (workflow,) = project.root.glob("new/.github/workflows/*")
    assert "{arch: sm120," in workflow.read_text()


def test_what_needs_cuda_says_so(command, project):
    rocm.publish(project.index)
    command("pin", "mine", f"vllm=={rocm.VERSION}")
    (project.root / "recipes").mkdir()
    (project.root / "recipes/served.yaml").write_text("lane: mine\nmodel: m\n")
    assert "recorded only for CUDA" in command("warm", "served", expect=1)
    assert "only for NVIDIA" in command("executor", "start", "--gpus=gfx1201", expect=2)
    assert "give --base an image" in command("image", "mine", "--arch=gfx1201", expect=1)
    command("init", "new", "mine", "--arch=gfx1151")
    assert "EXTRA_ARCHS=gfx1151" in (project.root / "new/.bazelrc").read_text()


def test_doctor(command, project):
    wheels = rocm.publish(project.index, requires=["torch"])
    command("pin", "mine", f"vllm=={rocm.VERSION}")
    command("build", "mine", "--arch=gfx1201")
    venv.create(project.root / "env", symlinks=True)
    (site,) = project.root.glob("env/lib/*/site-packages")
    for wheel in (wheels[1], *project.root.glob("dist/*.whl")):
        install(wheel, site)

    def doctor(gpus, *options, expect=1, **machine):
        return rocm.run(project, gpus, "doctor", "--python=env", *options, expect=expect, **machine)

    assert (
        doctor(["gfx1201"], "--lane=mine", expect=0, nvidia=[90]).splitlines()[-1] == "No errors."
    )
    assert "built for gfx1201, and the GPU is gfx1151" in doctor(["gfx1151"])
    assert "/dev/dri/renderD128 cannot be opened" in doctor(["gfx1201"], closed=["gfx1201"])
    kernels = {"sgl_kernel/__init__.py": "", "sgl_kernel/a.so": rocm.library(rocm.bundle("gfx942"))}
    install(toy.write_wheel(project.root, kernels, "sgl_kernel"), site)
    for files, cause in (
        (
            rocm.torch_files("gfx90a"),
            f"torch {rocm.TORCH} has no GPU code for gfx1201, only gfx90a",
        ),
        (rocm.CUDA_TORCH, "is not built for ROCm"),
    ):
        for old in site.glob("torch*"):
            shutil.rmtree(old)
        install(toy.write_wheel(project.root, files, "torch", rocm.TORCH), site)
        assert cause in (said := command("doctor", "--python=env", "--arch=gfx1201", expect=1))
        assert "sgl-kernel 9.0 has no GPU code for gfx1201, only gfx942" in said


def test_a_hip_patch_to_sglang_kernel_is_refused(command, project):
    files = {"sgl_kernel/__init__.py": "", "sgl_kernel/ops.so": rocm.LIBRARY}
    base = toy.write_wheel(project.root, files, "sglang_kernel")
    project.write_series(fix=toy.diff("sgl-kernel/csrc/allreduce/custom.hip", "old\n", "new\n"))
    said = command("build", base, "--patches=patches", "--arch=gfx1201", expect=1)
    assert "compiles no HIP" in said
