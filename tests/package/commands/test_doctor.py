"""Tests `doctor` on a real virtual environment, with a fake GPU driver."""

import json
import py_compile
import shutil
import struct
import subprocess
import sys
import venv

import pytest
from support import nvml, toy
from support.runfiles import install


class Server:
    def __init__(self, project):
        self.project = project
        toy.publish(
            project.index,
            changes={"vllm/__init__.py": "raise SystemExit('imported')\n"},
            requires=["torch==2.13.0"],
        )
        self.torch = self.publish_torch("2.13.0", "13.0")
        toy.Lane(project, fix=toy.engine_diff("return 5", "return 55"))
        self.wheel = (
            project.root
            / project.run("build", "toy", "--arch", "sm120", "-o", "out").stdout.strip()
        )
        venv.create(project.root / "venv", symlinks=True)
        (self.site,) = project.root.glob("venv/lib/*/site-packages")
        self.install(self.wheel)
        self.install(self.torch)

    def publish_torch(self, version, cuda):
        files = {"torch/version.py": f"cuda: Optional[str] = {cuda!r}\n"}
        return toy.write_wheel(self.project.index, files, name="torch", version=version)

    def install(self, wheel):
        for old in self.site.glob(wheel.name.split("-")[0] + "*"):
            shutil.rmtree(old)
        install(wheel, self.site)

    def errors(self, *options, gpus=(120,), cuda=13000):
        words = ["doctor", "--python", "venv", "--json", *options]
        code = nvml.program(
            list(gpus), f"from enginekiln.cli import main; raise SystemExit(main({words}))", cuda
        )
        result = subprocess.run(
            [sys.executable, "-c", code],
            cwd=self.project.root,
            env=self.project.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not result.stderr
        report = json.loads(result.stdout)
        assert all(finding["fix"] for finding in report["findings"])
        errors = [f["problem"] for f in report["findings"] if f["level"] == "error"]
        assert (result.returncode, report["ok"]) == (int(bool(errors)), not errors)
        return errors


@pytest.fixture
def server(project):
    return Server(project)


def test_a_sound_environment_passes_with_or_without_a_gpu(server):
    assert server.errors("--lane", "toy") == []
    assert server.errors(gpus=[]) == []
    assert "No errors." in server.project.run("doctor", "--python", "venv/bin/python").stdout


def test_an_engine_reinstalled_from_upstream_is_an_error(server):
    server.install(server.project.upstream)
    assert server.errors() == ["vllm 9.0 is upstream's wheel, with none of your patches"]


@pytest.mark.parametrize(
    ("path", "text", "problem"),
    [
        ("vllm/engine.py", toy.ENGINE, "is as upstream has it again, without fix.patch"),
        ("vllm/engine.py", "MINE = 1\n", "was edited after it was installed"),
        ("vllm/vendored.py", "MINE = 1\n", "was edited after it was installed"),
        ("vllm/vendored.py", None, "is missing"),
    ],
)
def test_a_changed_file_is_an_error(server, path, text, problem):
    (server.site / path).unlink()
    if text:
        (server.site / path).write_text(text)
    assert server.errors() == [f"{path} {problem}"]


def test_files_that_shadow_the_wheels_modules_are_reported(server):
    package, tag = server.site / "vllm", sys.implementation.cache_tag
    (package / "vendored").mkdir()  # Without an __init__.py, it hides nothing.
    (package / "mine.py").write_text("")
    bytecode = package / f"__pycache__/engine.{tag}.pyc"
    unchecked = {"invalidation_mode": py_compile.PycInvalidationMode.UNCHECKED_HASH}
    py_compile.compile(package / "engine.py", bytecode, **unchecked)
    assert server.errors() == []
    py_compile.compile(package / "mine.py", bytecode, **unchecked)
    (package / "engine").mkdir()
    (package / "engine/__init__.py").write_text(toy.ENGINE)
    (package / "vendored.abi3.so").write_text("")
    (server.project.root / "early").mkdir()
    (server.project.root / "early/vllm.py").write_text("")
    server.project.environment["PYTHONPATH"] += f":{server.project.root}/early"
    assert server.errors() == [
        f"{server.project.root}/early/vllm.py hides the installed vllm",
        f"{package}/engine/__init__.py is not from the wheel, and hides its vllm.engine",
        f"{package}/vendored.abi3.so is not from the wheel, and hides its vllm.vendored",
        f"{bytecode} is from another engine.py, and Python runs it unchecked",
    ]


def test_a_wrong_torch_is_an_error(server):
    server.install(server.publish_torch("2.11.0", "13.0"))
    assert server.errors() == ["torch 2.11.0 is installed, and the lock needs torch==2.13.0"]
    server.install(server.publish_torch("2.13.0+cpu", None))
    assert server.errors() == ["torch 2.13.0+cpu has no CUDA support"]


def test_a_wheel_for_another_gpu_is_reported(server):
    assert server.errors(gpus=[90]) == ["vllm holds GPU code for sm120, and the Card 0 is sm90"]
    assert len(server.errors("--arch", "8.6", gpus=[])) == 1
    assert server.errors(gpus=[90, 120]) == []


def test_a_driver_too_old_for_torch_or_for_the_ptx_is_an_error(server):
    assert server.errors(cuda=12080)[-1] == "torch is built for CUDA 13.0, and the driver runs 12.8"
    server.install(server.publish_torch("2.13.0", "12.8"))
    assert server.errors(cuda=12080) == [
        "on sm120 the driver must compile vllm's PTX 9.0, which is newer than its CUDA 12.8"
    ]


def test_a_stale_patch_set_a_wrong_lock_and_a_shadowing_checkout_are_reported(server):
    (server.project.root / "patches/toy/fix.patch").write_text(
        toy.engine_diff("return 5", "return 6")
    )
    assert server.errors() == []
    assert "and the lane toy has" in server.errors("--lane", "toy")[0]
    (server.project.root / "requirements.txt").write_text("numpy==2.0 --hash=sha256:0\n")
    assert server.errors("--lock", ".") == ["numpy is not installed, and the lock needs numpy==2.0"]
    shutil.copytree(server.site / "vllm", server.project.root / "checkout/vllm")
    server.project.environment["PYTHONPATH"] += f":{server.project.root}/checkout"
    assert "hides the installed vllm" in server.errors()[0]


def linking_to(*names, runpath=""):
    """Return the smallest ELF file that has a dynamic section with these needs."""
    texts = [*((1, name) for name in names), (29, runpath)]  # DT_NEEDED and DT_RUNPATH.
    strings = b"\0" + b"".join(text.encode() + b"\0" for _, text in texts)
    tags = [(tag, strings.index(text.encode() + b"\0")) for tag, text in texts]
    dynamic = b"".join(struct.pack("<2Q", *tag) for tag in (*tags, (0, 0)))
    header = bytearray(b"\x7fELF\x02\x01".ljust(64, b"\0"))
    struct.pack_into("<Q", header, 0x28, 64 + len(strings) + len(dynamic))
    struct.pack_into("<3H", header, 0x3A, 64, 2, 0)
    rows = [(3, 64, len(strings)), (6, 64 + len(strings), len(dynamic))]
    return (
        bytes(header) + strings + dynamic + b"".join(struct.pack("<4xI16xQQ24x", *r) for r in rows)
    )


def add_package(server, name, files, requires=()):
    server.install(toy.write_wheel(server.project.root, files, name, "1.0", requires))


def test_a_linked_library_must_be_in_a_wheel_or_on_the_system(server):
    optional = ("libavcodec.so.99", "libibverbs.so.99", "libcudart.so.99", "libcuda.so.1")
    optional += ("libamdhip64.so.99",)
    needs = ("libm.so.6", "libpreloaded.so.1", "libbeside.so.1", "libabsent.so.1", *optional)
    files = {"codec/_C.so": linking_to(*needs, runpath="$ORIGIN/../extra"), "codec/text.so": "x"}
    add_package(server, "codec", files)
    add_package(server, "other", {"other/lib/libpreloaded.so.1": linking_to()})
    (server.site / "extra").mkdir()
    (server.site / "extra/libbeside.so.1").touch()
    assert server.errors() == []  # Nothing requires that package yet.
    (metadata,) = server.site.glob("torch-*/METADATA")
    metadata.write_text("Requires-Dist: codec\n" + metadata.read_text())
    assert server.errors() == ["libabsent.so.1 cannot be loaded, and is needed by codec"]
    (server.site / "other/lib/libpreloaded.so.1").unlink()
    assert "libpreloaded.so.1 cannot be loaded" in server.errors()[1]


def test_a_library_may_name_another_by_its_path_as_a_joined_one_does(server):
    files = {"torch/version.py": "cuda = '13.0'\n", "torch/kept.so": linking_to()}
    files["torch/_C.so"] = linking_to("$ORIGIN/kept.so", "${ORIGIN}/../torch/kept.so")
    server.install(toy.write_wheel(server.project.root, files, "torch", "2.13.0"))
    assert server.errors() == []
    (kept := server.site / "torch/kept.so").unlink()
    assert f"{kept} cannot be loaded, and is needed by torch" in server.errors()


def test_torch_needs_its_cuda_libraries_but_not_the_driver(server):
    files = {"torch/version.py": "cuda = '13.0'\n"}
    files["torch/lib/libtorch_cuda.so"] = linking_to("libcuda.so.1", "libcudnn.so.99")
    server.install(toy.write_wheel(server.project.root, files, "torch", "2.13.0"))
    assert server.errors() == ["libcudnn.so.99 cannot be loaded, and is needed by torch"]


def test_a_torch_for_rocm_needs_the_systems_rocm(server):
    add_package(server, "torch", {"torch/lib/libtorch_hip.so": linking_to("libamdhip64.so.99")})
    said = server.project.run("doctor", "--python=venv", expect=1).stdout
    assert "libamdhip64.so.99 cannot be loaded" in said
    assert "install the ROCm release" in said


@pytest.mark.parametrize(
    ("second", "requires", "on_disk", "verdict"),
    [
        ("dsl_top", ["dsl-base"], ["second", "second"], None),
        ("dsl_top", ["dsl-base"], ["second", "base"], "those of dsl-top are needed"),
        ("dsl_cu13", [], ["second", "second"], None),
        ("dsl_cu13", [], ["base", "base"], "those of dsl-cu13 are needed"),
        ("rival", [], ["base", "base"], None),
        ("rival", [], ["base", "second"], "no package has all of its own"),
    ],
)
def test_wheels_that_overwrite_each_other(server, second, requires, on_disk, verdict):
    paths = ("shared/a.py", "shared/b.py", "tests/__init__.py", "build_backend.py")
    for name, text, needs in (("dsl_base", "base", []), (second, "second", requires)):
        add_package(server, name, dict.fromkeys(paths, text), needs)
        for path in paths:
            (server.site / path).unlink()
    for path, text in zip(paths, on_disk, strict=False):
        (server.site / path).write_text(text)
    assert [error.endswith(verdict) for error in server.errors()] == [True] * bool(verdict)
