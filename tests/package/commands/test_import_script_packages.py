"""Tests the import of scripts that edit the engine's companions too, as those for AMD GPUs do."""

import pytest
from support import toy
from support.dockerfiles import FROM, SITE, engine_with, sed

from enginekiln.cli import main

OLD = "import torch\ndef f():\n    return 5\n"
NEW = OLD.replace("5", "55")
FILES = {
    "amd_aiter": ["aiter/__init__.py", "aiter/mla.py", *(f"aiter_meta/{n}.py" for n in "abc")],
    "pytorch_triton_rocm": ["triton/__init__.py", "triton/backends/amd/driver.py"],
    "spare": ["spare/__init__.py"],
}
START = """import pathlib, sysconfig
site = pathlib.Path(sysconfig.get_paths()["purelib"])
def edit(path):
    path = pathlib.Path(path)
    path.write_text(path.read_text().replace("return 5\\n", "return 55\\n"))
edit(site / "vllm/engine.py")
"""
IF_HERE = "if pathlib.Path('vllm/engine.py').exists(): edit('vllm/engine.py')"
QUIETLY = START + "if (site / 'aiter/mla.py').exists(): edit(site / 'aiter/mla.py')\n"


@pytest.fixture
def index(project, importer):
    """The engine needs AITER only by way of another package."""
    toy.publish(project.index, requires=["pytorch-triton-rocm==1.0", "spare"])
    for name, paths in FILES.items():
        needs = ["amd-aiter"] if name == "spare" else []
        wheel = toy.write_wheel(project.index, dict.fromkeys(paths, OLD), name, "1.0", needs)
        # Only pure Python for ROCm may go with the toy engine, which is for CUDA.
        wheel.rename(wheel.with_name(f"{name}-1.0-py3-none-any.whl"))


def edited(project, folder):
    """The files that a package's series edits, each of which must get the script's new line."""
    text = "".join(path.read_text() for path in (project.root / folder).glob("*.patch"))
    names = [line.removeprefix("+++ b/") for line in text.splitlines() if line.startswith("+++")]
    assert text.count("\n+    return 55\n") == len(names)
    return names


@pytest.mark.usefixtures("index")
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("import.py", START + "import aiter.mla\nedit(aiter.mla.__file__)"),
        ("relative.py", QUIETLY.replace('edit(site / "vllm/engine.py")', IF_HERE)),
        ("test.sh", f"f={SITE}/aiter/mla.py; {sed(5, 55)}; [ ! -f $f ] || {sed(5, 55, '$f')}"),
    ],
)
def test_a_script_gets_the_files_of_a_package_that_it_looks_for(project, importer, name, code):
    importer.write({name: code})
    assert main(["import", "vllm==9.0", name, "--patches", "patches"]) == 0
    assert edited(project, "patches") == ["vllm/engine.py"]
    assert edited(project, "patches/amd-aiter") == ["aiter/mla.py"]


@pytest.mark.usefixtures("index")
def test_each_package_of_a_lane_gets_its_patch_once(project, importer, capsys):
    paths = ["aiter/mla.py", "aiter_meta/a.py", "triton/backends/amd/driver.py"]
    importer.write({"fix.py": START + f"for name in {paths}: edit(site / name)"})
    assert main(["pin", "toy", "vllm==9.0"]) == 0
    assert main(["import", "toy/amd-aiter", "fix.py"]) == 1
    assert "import it on toy" in capsys.readouterr().err
    assert main(["import", "toy", "fix.py"]) == 0
    assert main(["import", "toy", "fix.py"]) == 1
    assert "imported already" in capsys.readouterr().err
    built = {}
    for spec in ("toy", "toy/amd-aiter", "toy/pytorch-triton-rocm"):
        assert main(["build", spec, "--arch", "sm120", "-o", "out"]) == 0
        built |= toy.members(project.root / capsys.readouterr().out.strip())
    assert {name for name, data in built.items() if data == NEW.encode()} == set(paths)
    assert built["vllm/engine.py"].decode() == engine_with((5, 55))
    assert not (project.root / "patches/toy/spare").exists()


@pytest.mark.usefixtures("index")
def test_a_dockerfile_finds_a_package_whose_module_has_another_name(project, docker, capsys):
    assert main(["pin", "toy", "vllm==9.0"]) == 0
    capsys.readouterr()
    docker.run(f"{FROM}RUN {sed(5, 55, f'{SITE}/aiter/mla.py')}\n", spec="toy")
    assert edited(project, "patches/toy/amd-aiter") == ["aiter/mla.py"]


def test_a_packages_own_folder_is_the_one_in_its_name(project, importer):
    files = dict.fromkeys(FILES["amd_aiter"], OLD)
    importer.wheel = toy.write_wheel(project.root, files, "amd_aiter", "1.0")
    code = f"set -e; python3 -c 'import aiter'; {sed(5, 55, '$1/mla.py')}"
    importer.text("fix.sh", code, "--", "{package}")
    assert edited(project, "patches") == ["aiter/mla.py"]


def test_a_run_that_skips_an_edit_does_not_hide_one_that_fails(importer):
    code = START + "assert not pathlib.Path('vllm/vendored.py').exists(), 'no anchor'"
    assert "looks for vllm/vendored.py where" in importer.text("fix.py", code, expect=1)


def test_a_package_that_the_runtime_lacks_is_named_and_never_made(importer):
    assert "looked for aiter in vain" in importer.text("fix.py", QUIETLY)
    assert importer.changes() == {"vllm/engine.py": engine_with((5, 55))}
    code = f"mkdir -p {SITE}/aiter/configs; echo 1 > {SITE}/aiter/configs/gfx1201.json"
    assert "belongs to amd-aiter" in importer.text("add.sh", code, expect=1)


@pytest.mark.parametrize("has_sources", [False, True])
def test_an_edit_of_sources_that_cannot_be_compiled_is_left_out_only_by_force(
    project, importer, has_sources
):
    if has_sources:
        importer.wheel = "vllm==9.0"
    code = f"cd {SITE}; {sed(5, 55)}; [ ! -f csrc/kernel.cu ] || echo // >> csrc/kernel.cu"
    said = importer.text("fix.sh", code, expect=1)
    assert "csrc/kernel.cu" in said
    assert "other edits alone, add --force" in said
    assert "csrc/kernel.cu" in importer.run("fix.sh", "--force").partition("warning")[2]
    assert edited(project, "patches") == ["vllm/engine.py"]
