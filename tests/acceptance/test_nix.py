"""The real flake under real Nix and in its sandbox, with a stub in place of nixpkgs."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import fatbins, images, manual, toy
from support.nix import Nix

from enginekiln.base.derived import sha256_of

TARGET = "//:vllm_wheel_sm120"


@pytest.fixture(scope="module")
def nix(tmp_path_factory, users_environment):
    """One store for all tests, so that each file is downloaded once."""
    folder = tmp_path_factory.mktemp("nix")
    site = next(Path(root) for root in sys.path if Path(root, "bin/ruff").exists())
    (mypy := folder / "mypy").write_text(
        f'#!/bin/sh\nPYTHONPATH={site} exec {os.path.abspath(sys.executable)} -m mypy "$@"'
    )
    mypy.chmod(0o755)
    linters = {
        "mypy": mypy,
        "ruff": site / "bin/ruff",
        "clang-format": site / "clang_format/data/bin/clang-format",
        "buildifier": Path(os.environ["BUILDIFIER"]).resolve(),
    }
    stub = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], "tests/nix/stub")
    yield Nix(folder, stub, linters, users_environment)
    for parent, _, _ in os.walk(folder):  # The store is read-only.
        os.chmod(parent, 0o700)
    shutil.rmtree(folder)


def hashes(folder):
    return {path.name: sha256_of(path) for path in folder.iterdir()}


def test_the_shell_gives_the_same_bytes_and_the_same_cache_keys(nix, clone, tmp_path):
    checkout = clone()

    def develop(*command):
        return nix.flake(checkout.root, "develop", command=("--command", *command)).stdout

    cache = f"--disk_cache={tmp_path / 'actions'}"
    develop("bazel", "build", cache, TARGET)
    inside = checkout.root / develop("bazel", "cquery", "--output=files", TARGET).strip()
    develop("bazel", "shutdown")
    assert sha256_of(clone("uncached", cached=False).build(TARGET)) == sha256_of(inside)
    assert clone("outside").runners(TARGET, cache).keys() == {"disk cache hit"}

    develop("enginekiln", "build", "vllm", "--arch", "sm120", "-o", tmp_path / "dist")
    assert hashes(tmp_path / "dist") == {inside.name: sha256_of(inside)}
    for linter in ("ruff", "mypy", "buildifier", "clang-format"):
        assert "/nix/store/" in develop("bash", "-c", f"command -v {linter}")
        develop(linter, "--version")


def test_the_flake_has_a_package_and_a_check_that_can_fail(nix, clone):
    root = clone().root
    nix.flake(root, "flake", "check")
    assert "executor" in nix.flake(root, "run", ".", command=("--", "--help")).stdout
    (root / "python/enginekiln/steps/overlay.py").write_text("")
    assert "enginekiln-builds-a-wheel" in nix.flake(root, "flake", "check", fails=True).stderr


def test_a_lanes_wheel_has_bazels_bytes(nix, clone):
    checkout = clone()
    built, expected = nix.build(checkout.root, "vllm-sm120"), checkout.build(TARGET)
    assert hashes(nix.outside(built)) == {expected.name: sha256_of(expected)}


def test_a_lanes_bundle_has_bazels_bytes(nix, clone):
    checkout = clone()
    built = nix.outside(nix.build(checkout.root, "vllm-bundle-sm120"))
    assert hashes(built) == hashes(checkout.build("//:vllm_bundle_sm120"))


def test_a_wheel_with_a_cuda_patch_has_bazels_bytes(nix, clone):
    checkout = clone()
    shutil.rmtree(checkout.root / "patches/vllm")
    shutil.copytree(checkout.root / "tests/native/patches/quick", checkout.root / "patches/vllm")
    checkout.run("git", "add", "patches")
    built, expected = nix.build(checkout.root, "vllm-sm120"), checkout.build(TARGET)
    assert hashes(nix.outside(built)) == {expected.name: sha256_of(expected)}


def test_a_users_flake_builds_their_lanes_from_their_mirror(nix, clone, project, server):
    checkout, root = clone(), project.root
    for cpu in ("x86_64", "aarch64"):
        toy.publish(server.folder, "9.1", requires=["part"], cpu=cpu)
        code = {"vllm/_C.abi3.so": fatbins.library(["sm_87", "sm_90a", "sm_120"])}
        toy.write_wheel(server.folder, toy.PACKAGE | code, "vllm", "9.1", ["part"], cpu)
        toy.write_wheel(server.folder, {"part.py": ""}, "part", "1", cpu=cpu)
    project.environment["PIP_FIND_LINKS"] = str(server.folder)
    lane = toy.Lane(project, "mine", "9.1", fix=toy.engine_diff("return 5", "return 55"))
    project.run("pin", "mine", "mine", "--cpu=aarch64")
    project.run("pin", "local", project.upstream.relative_to(root))
    (example,) = manual.blocks(checkout.root / "docs/nix.md", "nix")
    example = example.replace("src = self;", 'src = self; extraArchs = [ "sm87" ];')
    (root / "flake.nix").write_text(example.replace("git+URL", f"git+{checkout.root.as_uri()}"))
    checkout.run("git", "init", "--quiet", cwd=root)
    checkout.run("git", "add", "flake.nix", "index", "patches", "third_party", cwd=root)
    mirror = {"inside": "enginekiln/", "PIP_EXTRA_INDEX_URL": f"{server.with_login}/simple"}

    missing = nix.flake(root, "build", ".#mine-sm90", inside="enginekiln/", fails=True)
    assert "cannot get vllm-9.1" in missing.stderr
    for name, command in {
        "mine-sm90": "build mine --arch=sm90",
        "mine-sm121": "build mine --arch=sm121 --cpu=aarch64",
        "mine-bundle-sm90-aarch64": "bundle mine --arch=sm90 --cpu=aarch64",
        "local-sm90": "build local --arch=sm90",
        "mine-sm87": "build mine --arch=sm87 --cpu=aarch64",
    }.items():
        project.run(*command.split(), "-o", name)
        assert hashes(nix.outside(nix.build(root, name, **mirror))) == hashes(root / name)

    first = nix.build(root, "mine-sm90", **mirror)
    project.run("pin", "local", "vllm==9.1")
    assert nix.build(root, "mine-sm90", **mirror) == first
    (lane.patches / "fix.patch").write_text(toy.engine_diff("return 5", "return 66"))
    (wheel,) = nix.outside(nix.build(root, "mine-sm90", **mirror)).iterdir()
    assert b"return 66" in toy.members(wheel)["vllm/engine.py"]


@pytest.mark.parametrize("system", ["on_host", "on_nixos"])
def test_the_command_locks_and_imports_with_nixs_python(nix, clone, project, system):
    program = nix.build(clone().root, "enginekiln") / "bin/enginekiln"
    path = "/usr/local/lib/python3.12/dist-packages/vllm/engine.py"
    (project.root / "fix.py").write_text(
        f"import ssl\ntext = open({path!r}).read()\n"
        f"open({path!r}, 'w').write(text.replace('return 5', 'return 55'))\n"
    )
    (project.root / "Dockerfile").write_text(
        "FROM vllm/vllm-openai:v9.0\nCOPY fix.py /fix.py\n"
        f"RUN python3 /fix.py && sed -i 's/return 7/return 77/' {path}\n"
    )
    # The cache gets copies of the tools, since NixOS would not see the targets of links.
    images.seed(links := project.root / "links", ("bootstrap", "bubblewrap", "strace"))
    shutil.copytree(links, project.root / "cache")
    names = ("ENGINEKILN_CACHE", "PIP_FIND_LINKS", "PIP_NO_INDEX")
    variables = {name: project.environment[name] for name in names}
    edits = {"fix.py": [b"return 55"], "Dockerfile": [b"return 55", b"return 77"]}
    for lane, (file, expected) in zip(("script", "docker"), edits.items(), strict=True):
        for words in (
            ("pin", lane, "vllm==9.0"),
            ("import", lane, file),
            ("build", lane, "--arch=sm120", "-o", lane),
        ):
            getattr(nix, system)(program, *words, cwd=project.root, **variables)
        (wheel,) = (project.root / lane).iterdir()
        assert all(text in toy.members(wheel)["vllm/engine.py"] for text in expected)
