"""The real flake under real Nix, with a stand-in for nixpkgs."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from enginekiln.fetch.pin import read_lock
from enginekiln.fetch.store import fetch

TARGET = "//:vllm_wheel_sm120"


@pytest.fixture
def nix(clone, tmp_path):
    assert shutil.which("nix"), "these tests need nix on PATH"
    checkout = clone()
    stand_in = shutil.copytree(checkout.root / "tests/nix/stand_in", tmp_path / "nixpkgs")
    for lock in ("cli", "compressor", "libraries"):
        for pin in read_lock(checkout.root / f"third_party/toolchains/{lock}.json"):
            shutil.copyfile(fetch(pin), tmp_path / pin.file)
    venv = tmp_path / "venv"
    checkout.run("python3", "-m", "venv", venv)
    checkout.run(venv / "bin/pip", "install", "-q", "packaging", "uv", "mypy")
    site = next(Path(root) for root in sys.path if Path(root, "bin/ruff").exists())
    programs = {
        "wheels": tmp_path,
        "python3": venv / "bin/python3",
        "mypy": venv / "bin/mypy",
        "git": shutil.which("git"),
        "ruff": site / "bin/ruff",
        "clang-format": site / "clang_format/data/bin/clang-format",
        "buildifier": Path(os.environ["BUILDIFIER"]).resolve(),
    }
    (stand_in / "programs.json").write_text(json.dumps(programs, default=str))
    settings = "experimental-features = nix-command flakes\nsandbox = false\nsubstituters =\n"
    settings += "build-users-group =\nflake-registry = /dev/null/none\n"

    def run(*words, command=()):
        options = ("--override-input", "nixpkgs", f"path:{stand_in}", "--no-write-lock-file")
        return checkout.run("nix", *words, *options, *command, NIX_CONFIG=settings)

    run.checkout = checkout
    run.develop = lambda *command: run("develop", command=("--command", *command))
    return run


def test_nix_gives_the_same_bytes_and_the_same_cache_keys(nix, clone, tmp_path):
    cache = f"--disk_cache={tmp_path / 'actions'}"
    nix.develop("bazel", "build", cache, TARGET)
    built = nix.develop("bazel", "cquery", "--output=files", TARGET).stdout.strip()
    inside = (nix.checkout.root / built).read_bytes()
    assert clone("uncached", cached=False).build(TARGET).read_bytes() == inside
    assert clone("outside").runners(TARGET, cache).keys() == {"disk cache hit"}

    nix.develop("enginekiln", "build", "vllm", "--arch", "sm120", "-o", tmp_path / "dist")
    assert [wheel.read_bytes() == inside for wheel in (tmp_path / "dist").iterdir()] == [True]
    for linter in ("ruff", "mypy", "buildifier", "clang-format"):
        assert "/nix/store/" in nix.develop("bash", "-c", f"command -v {linter}").stdout
        nix.develop(linter, "--version")


def test_the_flake_has_a_package_and_a_check_that_can_fail(nix):
    nix("flake", "check")
    assert "executor" in nix("run", ".", command=("--", "--help")).stdout
    (nix.checkout.root / "python/enginekiln/steps/overlay.py").write_text("")
    with pytest.raises(AssertionError, match="enginekiln-builds-a-wheel"):
        nix("flake", "check")
