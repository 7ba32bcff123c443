"""An image's entry point serves a real model, with no file of the host's but the driver's."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from support import images
from support.runfiles import runfile
from support.serving import NAMED, ask, check, driver_options, note_runs

from enginekiln.serving.launch import started

ORACLE = Path(__file__).parent.parent / "support/probes/oracle.py"


@pytest.fixture(scope="module")
def image(image_cache, tmp_path_factory):
    """Its files, and its settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINEKILN_CACHE", str(image_cache))
        tools, layout = images.Tools(), runfile("IMAGE")
    root = tools.unpack(layout, tmp_path_factory.mktemp("image") / "root")
    return root, tools.described(layout, "--config")["config"]


@pytest.fixture(scope="module")
def site(image):
    root, _ = image
    (site,) = (path.parent for path in root.glob("**/site-packages/vllm"))
    for program in (site.parents[2] / "bin/ninja", site / "nvidia/cu13/bin/nvcc"):
        note_runs(program, root / "tmp/compiles", root)
    return site


def serve(image, home):
    root, settings = image
    (log := root / "tmp/compiles").write_text("")
    (cache,) = (line.removeprefix("HOME=") for line in settings["Env"] if line.startswith("HOME="))
    options = ["--bind", home, cache, "--setenv", "HF_HUB_OFFLINE", "1"]
    for file in runfile("MODEL").parent.iterdir():
        options += ["--ro-bind", file, f"/model/{file.name}"]
    network = ["--share-net", "--setenv", "DO_NOT_TRACK", "1", "--setenv", "PYTHONUNBUFFERED", "1"]
    start = images.entering(root, settings, *options, *network, *driver_options())
    command = [*settings["Entrypoint"], "/model", *NAMED]
    with started(command, {"HOME": str(home)}, start) as server:
        replies = ask(server, log)
    oracle = ["python3", "-c", ORACLE.read_text(), "/model", *replies.for_the_oracle]
    printed = subprocess.check_output([*images.entering(root, settings, *options), *oracle])
    check(replies, json.loads(printed.splitlines()[-1]))
    return replies


@pytest.mark.usefixtures("site")
def test_the_entry_point_serves_and_compiles_nothing(image, tmp_path):
    serve(image, tmp_path)


def test_a_wheel_with_a_patched_kernel_serves(image, site, tmp_path):
    """Its Python halves what its kernel doubles."""
    shutil.rmtree(site / "vllm")
    with zipfile.ZipFile(runfile("VLLM_WHEEL")) as wheel:
        wheel.extractall(site, [name for name in wheel.namelist() if name.startswith("vllm/")])
    assert [file for file in serve(image, tmp_path).loaded if ".kept-" in file]
    assert any(b"silu_and_mul" in graph.read_bytes() for graph in tmp_path.rglob("*.py"))
