"""Bazel and the command line build the same bytes from the lanes of make_workspace.py."""

import hashlib
import os
import subprocess
import sys

import pytest
from support import images, toy
from support.runfiles import runfile

from enginekiln.gpu.nvidia import fatbin

PRODUCTS = {
    "WHEEL": "build toy --arch sm120",
    "SEVERAL": "build toy --arch sm89,sm120",
    "BUNDLE": "bundle toy --arch sm120",
    "IMAGE": "image toy --arch sm120 --base base",
    "RECIPE_IMAGE": "image served --arch sm120 --base base",
    "PATCHED_IMAGE": "image installed --arch sm120",
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    locks = ("bootstrap", "cmake", "cuda", "gcc", "image", "image_tools", "python", "zstd")
    images.seed(folder := tmp_path_factory.mktemp("cache"), locks)
    return folder


def hashes(path):
    files = (
        {path.name: path} if path.is_file() else {p.relative_to(path): p for p in path.rglob("*")}
    )
    return {
        str(name): hashlib.sha256(file.read_bytes()).hexdigest()
        for name, file in files.items()
        if file.is_file()
    }


@pytest.mark.parametrize("product", PRODUCTS)
def test_the_command_line_gives_bazels_bytes(product, cache, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "enginekiln", *PRODUCTS[product].split(), "-o", tmp_path / "out"],
        cwd=runfile("WORKSPACE").resolve().parent,
        env=os.environ | {"ENGINEKILN_CACHE": str(cache)},
        check=True,
    )
    built = hashes(tmp_path / "out")
    assert built
    assert built == hashes(runfile(product))


def test_bazel_compiles_a_patch_for_each_chosen_architecture():
    wheel = runfile("SEVERAL")
    assert "+sm89.sm120." in wheel.name
    (container,) = fatbin.containers(toy.members(wheel)["vllm/_C.abi3.so"], "the library")
    assert sorted(map(str, container.images)) == ["sm_120", "sm_89"]
