"""Runs the shell blocks of the guides, with small releases in place of the real ones."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import images, manual, rocm, toy
from support.file_server import FileServer

import enginekiln

LONG_AGO = "def keep_alive():\n    seconds = 5\n    return seconds\n"
SETTINGS = 'import os\nKEEP = os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5")\n'
SCRIPT = (
    "p = '/usr/local/lib/python3.12/dist-packages/vllm/server.py'\n"
    "text = open(p).read()\nopen(p, 'w').write(text.replace('= 5', '= 60'))\n"
)
RUN_HERE = {
    *("README", "add-a-patch", "compose", "contributing", "dockerfile-to-wheel", "doctor"),
    *(
        "downloads-and-cache",
        "edit-and-run",
        "edit-a-series",
        "own-repository",
        "patch-cuda",
        "serving",
    ),
    "amd",
    *("bases", "dgx-spark", "find-a-fault", "images", "packages", "tutorial", "upgrade-a-lane"),
}


def run_guide(project, *names):
    assert set(names) <= RUN_HERE
    pages = {page.stem: page for page in manual.pages()}
    blocks = [block for name in names for block in manual.local_blocks(pages[name])]
    prelude = f'set -e\nenginekiln() {{ "{sys.executable}" -m enginekiln "$@"; }}\n'
    result = subprocess.run(
        ["bash", "-c", prelude + "".join(blocks)],
        cwd=project.root,
        env=project.environment | toy.GIT_USER,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def released(project):
    files = {"vllm/server.py": LONG_AGO, "vllm/envs.py": SETTINGS}
    for version in ("0.28.0", "0.31.0"):
        toy.publish(project.index, version, files, requires=["torch==2.13.0"])
    toy.write_wheel(project.index, {"torch/version.py": "cuda = '13.0'\n"}, "torch", "2.13.0")
    (project.root / "fix_keep_alive.py").write_text(SCRIPT)
    return project


def built_file(folder, name, package="vllm"):
    (wheel,) = folder.glob(f"{package}-*.whl")
    return toy.members(wheel)[name].decode()


def test_no_page_has_commands_that_nothing_runs():
    assert {page.stem for page in manual.pages() if manual.local_blocks(page)} == RUN_HERE


def test_the_tutorial(released):
    assert "No errors." in run_guide(released, "tutorial")
    (settings,) = released.root.glob("home/serving/lib/*/site-packages/vllm/envs.py")
    assert settings.read_text() == SETTINGS.replace('"5"', '"75"')


def test_the_readme(released):
    assert "applies" in run_guide(released, "README")
    assert "seconds = 60" in built_file(released.root / "mine/dist", "vllm/server.py")


def test_a_repository_of_ones_own(released):
    run_guide(released, "own-repository")
    assert built_file(released.root / "mine/dist", "vllm/server.py") == LONG_AGO
    assert (released.root / "mine/third_party/lanes/next.json").exists()


def test_patching_cuda(released):
    """With no compiler. tests/native builds real sources by the same commands."""
    toy.Lane(released, "vllm", "0.28.0", fix=toy.engine_diff("return 3", "return 30"))
    assert "applies" in run_guide(released, "patch-cuda")
    assert "return 30" in built_file(released.root / "dist", "vllm/engine.py")


def test_images(released, tools):
    toy.Lane(released, "vllm", "0.28.0")
    (wheel,) = released.index.glob("vllm-0.28.0-*.whl")
    base = images.write_layout(released.root / "base", images.as_installed(wheel))
    tools.copy(f"oci:{base}", f"oci-archive:{released.root}/upstream.tar")
    (released.root / "fixes").mkdir()
    (released.root / "fixes/a.patch").write_text(toy.engine_diff("n 5", "n 55"))
    run_guide(released, "images")
    assert tools.described(released.root / "image")["Architecture"] == "amd64"
    root = tools.unpack(released.root / "patched", released.root / "root")
    assert "return 55" in (root / images.SITE / "vllm/engine.py").read_text()


def test_amd(released, tools):
    index = FileServer(released.root / "rocm", is_private=False)
    files = rocm.VLLM | {"vllm/server.py": LONG_AGO}
    wheels = [
        toy.write_wheel(index.folder, files, version="0.28.0+rocm721", requires=["torch"]),
        toy.write_wheel(index.folder, rocm.torch_files(), "torch", rocm.TORCH),
    ]
    base = images.write_layout(released.root / "base", *map(images.as_installed, wheels))
    tools.copy(f"oci:{base}", f"oci-archive:{released.root}/rocm.tar")
    released.environment["ROCM_INDEX"] = f"{index.url}/simple"
    run_guide(released, "amd")
    index.stop()
    (wheel,) = released.root.glob("bundle/**/vllm-0.28.0+rocm721.gfx1201.*.whl")
    assert b"seconds = 60" in toy.members(wheel)["vllm/server.py"]
    root = tools.unpack(released.root / "image", released.root / "root")
    assert "seconds = 60" in (root / images.SITE / "vllm/server.py").read_text()


def test_add_a_patch(project):
    lane = toy.Lane(project, "mine")
    (lane.patches / "my-fix.patch").write_text("Add 50\n\n" + toy.engine_diff("n 5", "n 55"))
    assert "my-fix.patch: Add 50" in run_guide(project, "add-a-patch")


def test_the_tasks_around_one_lane(released):
    toy.Lane(released, "vllm", "0.28.0", fix=toy.engine_diff("return 5", "return 55"))
    said = run_guide(released, "edit-a-series", "downloads-and-cache", "serving", "doctor")
    assert "has vllm, and is up to date" in run_guide(released, "edit-and-run")
    assert all(words in said for words in ("as the work tree has it", "Removed:", "No errors."))


def test_an_engine_an_origin_and_a_platform_take_a_file_and_a_line(project):
    package = project.root / "checkout/python/enginekiln"
    shutil.copytree(Path(enginekiln.__file__).parent, package)
    for block in manual.blocks("docs/contributing.md", "python"):
        module = package / block.partition("\n")[0].removeprefix("# ")
        module.write_text(block)
        registry = module.with_name("__init__.py")
        listed = r"((?:_MODULES|_FOR_SPECS) = \([^)]*?),?\s*\)"
        registry.write_text(re.sub(listed, rf'\1, "{module.stem}")', registry.read_text()))
    project.environment["PYTHONPATH"] = f"{package.parent}:{os.environ['PYTHONPATH']}"
    toy.write_wheel(project.index, {"lmdeploy/__init__.py": "X = 1\n"}, "lmdeploy", "0.9.0")
    (project.root / "fixes").mkdir()
    (project.root / "fixes/a.patch").write_text(toy.diff("lmdeploy/new.py", None, "Y = 2\n"))
    (project.root / "shared").mkdir()
    project.upstream.rename(project.root / "shared" / project.upstream.name)
    toy.write_wheel(project.index, toy.PACKAGE, requires=["part"], cpu="riscv64")
    for cpu in ("riscv64", "x86_64"):
        toy.write_wheel(project.index, {}, "part", "1", cpu=cpu)
    for wheel in list(project.index.glob("*_riscv64.whl")):  # That CPU has no manylinux_2_28.
        wheel.rename(wheel.with_name(wheel.name.replace("2_28", "2_39")))
    run_guide(project, "contributing")
    patched, shared = sorted(project.root.glob("dist/*.whl"))
    assert toy.members(patched)["lmdeploy/new.py"] == b"Y = 2\n"
    assert shared.name.startswith("vllm-9.0+sm120")
    assert [path.stem[-7:] for path in project.root.glob("bundle/*.whl")] == ["riscv64"] * 2


def test_a_compose_service(project, released):
    page = "docs/compose.md"
    (project.root / "compose.yaml").write_text(*manual.blocks(page, "yaml"))
    (project.root / "engine.py").write_text(toy.ENGINE + "MINE = 1\n")
    (project.root / "chat.jinja").write_text("{{ messages }}")
    assert manual.blocks(page, "text")[0] in run_guide(project, "compose")
    (wheel,) = project.root.glob("dist/*.whl")
    assert toy.members(wheel)["vllm/engine.py"].endswith(b"MINE = 1\n")


def test_from_a_dockerfile_to_an_image(project, released, tools):
    (project.root / "pr-1234.diff").write_text(toy.engine_diff("return 5", "return 55"))
    (project.root / "overlay").mkdir()
    (project.root / "overlay/vendored.py").write_text("VENDORED = 2\n")
    toy.write_wheel(project.index, {"soundfile.py": ""}, "soundfile", "0.13.1")
    page = "docs/dockerfile-to-wheel.md"
    (project.root / "Dockerfile").write_text(*manual.blocks(page, "dockerfile"))
    said = run_guide(project, "dockerfile-to-wheel")
    assert manual.blocks(page, "text")[0] in said
    assert "No errors." in said
    assert project.lock("mine")["packages"] == {"soundfile": "soundfile==0.13.1"}
    (site,) = project.root.glob("env/lib/*/site-packages/vllm")
    # As `docker load` reads it.
    subprocess.run(["tar", "-cf", "i.tar", "-hC", "image", "."], cwd=project.root, check=True)
    loaded = f"docker-archive:{project.root}/i.tar:localhost/mine:sm120"
    settings = json.loads(tools.skopeo("inspect", "--config", loaded))["config"]
    assert settings["Entrypoint"] == ["vllm", "serve"]
    root = tools.unpack(project.root / "image", project.root / "root")
    code = "import soundfile, vllm.server as s, vllm.engine as e; print(s.keep_alive(), e.step_5())"
    assert (
        subprocess.check_output([*images.entering(root, settings), "python", "-c", code])
        == b"60 55\n"
    )
    assert "seconds = 60" in (site / "server.py").read_text()
    assert "return 55" in (site / "engine.py").read_text()
    assert (site / "vendored.py").read_text() == "VENDORED = 2\n"


def test_upgrade_a_lane(project):
    for version, text in (
        ("0.30.99", toy.ENGINE),
        ("0.31.0", toy.ENGINE.replace("return 5", "return 6")),
    ):
        toy.publish(project.index, version, {"vllm/engine.py": text})
    fixed_otherwise, kept = (
        toy.engine_diff("return 5", "return 55"),
        toy.engine_diff("return 9", "return 99"),
    )
    lane = toy.Lane(project, "vllm", "0.30.99", fixed=fixed_otherwise, kept=kept)
    assert "conflict   fixed.patch" in run_guide(project, "upgrade-a-lane")
    expected = toy.ENGINE.replace("return 5", "return 6").replace("return 9", "return 99")
    assert lane.built("vllm")["vllm/engine.py"].decode() == expected


def test_bases(project):
    toy.publish(project.index, "0.28.0")
    for name, text in (toy.PACKAGE | toy.SDIST_ONLY | {"vllm/forked.py": "X = 1\n"}).items():
        (project.root / "my-fork" / name).parent.mkdir(parents=True, exist_ok=True)
        (project.root / "my-fork" / name).write_text(text)
    run_guide(project, "bases")
    assert built_file(project.root / "dist", "vllm/forked.py") == "X = 1\n"


def test_packages(project):
    toy.publish(project.index, requires=["transformers", "torchaudio"])
    for name, version in (("transformers", "5.9.1"), ("transformers", "6"), ("torchaudio", "2")):
        toy.write_wheel(project.index, {f"{name}/__init__.py": "X = 1\n"}, name, version)
    (wheels := project.root / "wheels").mkdir()
    plugin = toy.write_wheel(wheels, {}, "my_plugin", "1.0")
    plugin.rename(wheels / "my_plugin-1.0-py3-none-any.whl")
    (project.root / "fix.diff").write_text(
        toy.diff("transformers/__init__.py", "X = 1\n", "X = 2\n")
    )
    toy.Lane(project, "mine")
    run_guide(project, "packages")
    assert (
        built_file(project.root / "bundle", "transformers/__init__.py", "transformers") == "X = 2\n"
    )
    locked = {pin["name"]: pin["version"] for pin in project.lock("mine")["runtime"]}
    assert locked == {"my-plugin": "1.0", "torchaudio": "2", "transformers": "5.9.1"}


def test_the_dgx_spark(project):
    for cpu in ("x86_64", "aarch64"):
        toy.publish(project.index, "0.28.0", cpu=cpu)
    toy.Lane(project, "vllm", "0.28.0", fix=toy.engine_diff("return 5", "return 55"))
    project.run("pin", "vllm", "vllm", "--cpu=aarch64")
    run_guide(project, "dgx-spark")
    assert "return 55" in built_file(project.root / "spark", "vllm/engine.py")
    wheels = [*project.root.glob("spark/*.whl"), *project.root.glob("dist/*.whl")]
    assert [path.stem[-7:] for path in wheels] == ["aarch64"] * 2


def test_find_a_fault(project):
    edits = (toy.engine_diff(f"return {n}", f"return -{n}") for n in (3, 7))
    toy.Lane(project, "mine", **dict(zip(("first", "second"), edits, strict=True)))
    (project.root / "try.py").write_text("from vllm import engine\nassert engine.step_7() == 7\n")
    said = run_guide(project, "find-a-fault")
    assert "Patches:\n  - second.patch" in said
    assert "second.patch is the first bad patch" in said
