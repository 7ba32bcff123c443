"""Our images in the hands of real tools. These need root, conda-forge and `qemu-x86_64`."""

import os
import shutil

import pytest
from support import toy
from support.podman import Podman

from enginekiln.base.folders import cache_folder
from enginekiln.fetch import bootstrap

SERVER = """import http.server, json, os, sys
def main():
    os.makedirs(kernels := os.path.expanduser("~/.cache/vllm"), exist_ok=True)
    os.makedirs(models := os.environ["HF_HOME"], exist_ok=True)
    for folder in (kernels, models):
        open(f"{folder}/written-by-{os.getuid()}", "w")
    print(json.dumps([sys.argv[1:], sorted(os.listdir(models))]))
    if "--port" in sys.argv:
        http.server.test(http.server.SimpleHTTPRequestHandler, port=8000, bind="127.0.0.1")
"""


@pytest.fixture
def project(project):
    """With the user's own cache and conda settings, and a toy engine that has a server."""
    bootstrap.load_libraries()
    project.environment |= {"ENGINEKILN_CACHE": str(cache_folder()), "HOME": os.environ["HOME"]}
    files = toy.PACKAGE | {"vllm/cli.py": SERVER}
    toy.publish(project.index, changes=files)
    points = {"vllm-9.0.dist-info/entry_points.txt": "[console_scripts]\nvllm = vllm.cli:main\n"}
    toy.write_wheel(project.index, files | toy.WHEEL_ONLY | points)
    toy.Lane(project, fix=toy.engine_diff("return 5", "return 55"))
    yield project
    shutil.rmtree(project.root, ignore_errors=True)


@pytest.fixture
def build(project):
    def image(*options, spec="toy", declared=""):
        if declared:
            (project.root / "images").mkdir()
            (project.root / "images/toy.yaml").write_text(declared)
        if "packages:" in declared:
            project.run("pin", "toy")
        project.run("image", spec, "--arch", "sm120", "-o", "image", *options)
        return project.root / "image"

    return image


@pytest.fixture
def podman(tmp_path_factory):
    yield (started := Podman(tmp_path_factory.mktemp("podman") / "own"))
    started.remove()
