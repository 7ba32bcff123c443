"""`warm` records a launch, and a bundle then uses that only where it holds."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import compiling_engine, images, nvml, toy

# The driver's stand-in, for every process of an environment. CARDS lists each GPU's capability.
DRIVER = {
    "fake_nvml.py": Path(nvml.__file__).read_text(),
    "fake_nvml.pth": "import ctypes, os, fake_nvml; "
    "ctypes.CDLL = fake_nvml.FakeNvml(eval(os.environ.get('CARDS', '[120]'))).load\n",
}
HEADER = "vllm/third_party/deep_gemm/include/gemm.cuh"
EVERYTHING = {"triton", "odd_size", "deep_gemm", "flashinfer_autotune_cache", "torch_compile_cache"}
FIX = toy.engine_diff("return 5", "return 55")


def on_a_gpu(project, *words, expect=0, cards=(120,)):
    code = "import sys; from enginekiln.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", nvml.program(list(cards), code), *words]
    done = subprocess.run(
        command,
        cwd=project.root,
        env=project.environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    assert "enginekiln/cli" not in done.stderr, "a traceback of ours"
    return done.stdout + done.stderr


def recipes(project):
    return {path.name: path.read_bytes() for path in (project.root / "recipes").iterdir()}


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """A project with the warmed recipe `chat`, whose bundle is installed in `env`."""
    project = toy.Project(tmp_path_factory.mktemp("warmed"))
    images.seed(project.root / "cache", ("bootstrap", "image", "image_tools", "zstd"))
    files = toy.PACKAGE | {
        "vllm/cli.py": Path(compiling_engine.__file__).read_text(),
        HEADER: "1\n",
    }
    toy.publish(project.index, changes=files)
    points = {"vllm-9.0.dist-info/entry_points.txt": "[console_scripts]\nvllm = vllm.cli:main\n"}
    toy.write_wheel(project.index, files | toy.WHEEL_ONLY | points, requires=["driver"])
    toy.write_wheel(project.index, DRIVER, "driver", "1.0")
    toy.Lane(project, fix=FIX)
    (project.root / "recipes").mkdir()
    (project.root / "recipes/chat.yaml").write_text("lane: toy\nmodel: m\nargs: [--size, 1, -x]\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(project.environment, "CUDA_HOME", "/recorded/cuda")
        patch.setitem(project.environment, "CXX", "/recorded/g++")
        on_a_gpu(project, "warm", "chat")
    project.install("chat")
    return project


@pytest.fixture
def start(warmed, tmp_path):
    """Starts a copy of the install with a new home. Gives what it compiled, and its output."""
    site = shutil.copytree(warmed.root / "env/lib/python3.12/site-packages", tmp_path / "site")

    def run(*arguments, **variables):
        code = f"import site; site.addsitedir({str(site)!r}); from vllm.cli import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", code, "serve", *(arguments or ("m", "--size", "1", "-x"))],
            env={"HOME": str(tmp_path / 'a "home"'), **variables},
            capture_output=True,
            text=True,
            check=True,
        )
        lines = [line.split() for line in done.stdout.splitlines()]
        compiled = {words[1] for words in lines if words[0] == "compiled"} - {"assets"}
        return compiled, done.stdout + done.stderr

    def rebuild(**patches):
        """Puts a wheel with other patches into the install, as pip does."""
        warmed.write_series(**patches)
        wheel = warmed.wheel("chat")
        (warmed.patches / "header.patch").unlink(missing_ok=True)
        warmed.write_series(fix=FIX)
        for folder in (site / "vllm", *site.glob("vllm-*.dist-info")):
            shutil.rmtree(folder)
        zipfile.ZipFile(wheel).extractall(site)

    run.site, run.rebuild = site, rebuild
    return run


def test_a_first_start_elsewhere_compiles_nothing(warmed, start):
    words = ("-x", "--model=m", "--size=1", "--served-model-name", "mine")
    compiled, said = start(*words, CUDA_HOME="/other/cuda")
    assert not compiled
    assert "enginekiln: using the kernel cache of chat\n" in said
    assert "answer 55\nplan 1\n" in said
    assert "compiled assets" in said, "downloads are not recorded"
    assert "kernel cache" not in on_a_gpu(warmed, "doctor", "--python", "env")


def test_without_the_cache_it_compiles_everything(start):
    assert start(ENGINEKILN_SKIP_KERNEL_CACHE="1")[0] == EVERYTHING


def test_another_gpu_takes_nothing(warmed, start):
    compiled, said = start(CARDS="[90, 120]", CUDA_VISIBLE_DEVICES="GPU-1")
    assert compiled == EVERYTHING
    assert "because it is for the Card 0, and this machine has Card 1" in said
    warmed.environment["CUDA_VISIBLE_DEVICES"] = "GPU-1"
    found = on_a_gpu(warmed, "doctor", "--python", "env", cards=(90, 120))
    del warmed.environment["CUDA_VISIBLE_DEVICES"]
    assert "warning: the kernel cache is not used, because it is for the Card 0" in found


def test_another_lock_takes_nothing(start):
    (start.site / "driver-1.0.dist-info").rename(start.site / "driver-2.0.dist-info")
    compiled, said = start()
    assert compiled == EVERYTHING
    assert "it is for driver 1.0, and 2.0 is installed" in said


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (("m", "--size", "2", "-x"), {}, "--size differs"),
        ((), {"CXX": "clang++"}, "CXX differs"),
        (("other", "--size", "1", "-x"), {}, "--model differs"),
        (
            (),
            {"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "1"},
            "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB differs",
        ),
    ],
)
def test_another_launch_is_traced_and_measured_anew(start, arguments, variables, cause):
    compiled, said = start(*arguments, **variables)
    assert compiled == {"torch_compile_cache"}
    assert f"except for launch: {cause}" in said
    assert "plan None" in said


def test_a_patch_outdates_only_what_it_can_change(start):
    start.rebuild(fix=toy.engine_diff("return 5", "return 66"))
    compiled, said = start()
    assert compiled == {"torch_compile_cache", "flashinfer_autotune_cache"}
    assert "answer 66" in said
    assert "engine, launch: the patches have changed" in said
    start.rebuild(fix=FIX, header=toy.diff(HEADER, "1\n", "2\n"))
    assert start()[0] == {"torch_compile_cache", "flashinfer_autotune_cache", "deep_gemm"}


def test_a_mounted_file_is_not_masked(start):
    (start.site / "vllm/engine.py").write_text(toy.ENGINE.replace("return 5", "return 77"))
    _, said = start()
    assert "answer 77" in said
    assert "a file of vllm was changed after its install" in said


def test_a_damaged_cache_is_refused(warmed, start):
    (path,) = warmed.root.glob("recipes/*.kernels")
    (installed,), whole = start.site.glob("enginekiln_kernel_caches/*"), path.read_bytes()
    installed.write_bytes(whole[:-30])
    compiled, said = start()
    assert compiled == EVERYTHING
    assert "card_0.zip is damaged" in said
    path.write_bytes(whole[:-30])
    said = warmed.run("bundle", "chat", "--arch", "sm120", "-o", "no", expect=1).stderr
    path.write_bytes(whole)
    assert f"{path.name} is damaged" in said
    assert not (warmed.root / "no").exists()


def test_each_gpu_has_one_recording(warmed):
    before = recipes(warmed)
    on_a_gpu(warmed, "warm", "chat", "--dummy-weights")
    (recording,) = json.loads((after := recipes(warmed))["chat.lock"])["recordings"]
    assert after.keys() == {"chat.yaml", "chat.lock", recording["file"]} != before.keys()
    (warmed.root / "recipes" / recording["file"]).unlink()
    for name, data in before.items():
        (warmed.root / "recipes" / name).write_bytes(data)


def test_the_launch_keeps_a_recipes_own_python_path(warmed, tmp_path):
    (tmp_path / "my_plugin.py").write_text("raise RuntimeError('Error: the plugin was found')\n")
    text = f"lane: toy\nmodel: m\nargs: [--plugin]\nenv: {{PYTHONPATH: {tmp_path}}}\n"
    (warmed.root / "recipes/bad.yaml").write_text(text)
    assert "the plugin was found" in on_a_gpu(warmed, "warm", "bad", expect=1)


@pytest.mark.parametrize(
    ("text", "cards", "expected"),
    [
        ("model: m\nargs: [--crash]", [120], "RuntimeError: the model does not fit"),
        ("model: m", [120], "the engine wrote the value of HF_TOKEN into deep_gemm/"),
        ("model: m", [], "there is no GPU here"),
        ("model: m", [120, 120], "one kind of GPU, and this machine has: Card 0, Card 1"),
        ("", [120], "names no model"),
    ],
)
def test_a_launch_that_fails_records_nothing(warmed, monkeypatch, text, cards, expected):
    (warmed.root / "recipes/bad.yaml").write_text(f"lane: toy\n{text}\n")
    for name in ("HF_TOKEN", "LEAK"):
        monkeypatch.setitem(warmed.environment, name, "made-up-token")
    before = recipes(warmed)
    said = on_a_gpu(warmed, "warm", "bad", expect=1, cards=cards)
    assert expected in said
    assert "made-up" not in said
    assert recipes(warmed) == before
