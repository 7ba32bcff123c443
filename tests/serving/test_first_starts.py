"""A warmed recipe's first start compiles nothing, and its kernel cache never masks a patch.

Each start has a new home folder, another install path than the recording had, and no toolkit.
WARMED_RECIPES may name a folder for the recordings, which runs of these tests then share.
"""

import json
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from engine_server import without_toolkit
from support import images, toy
from support.runfiles import runfile
from support.serving import COUNTING, OPENING, driver_options, note_runs
from warmed_recipes import KINDS, RECIPES, Workspace

from enginekiln.fetch.store import fetch
from enginekiln.lanes.recipe import find_lane
from enginekiln.serving.launch import started

COMPILERS = ("nvidia/cu13/bin/nvcc", "nvidia/cu13/bin/ptxas", "triton/backends/nvidia/bin/ptxas*")
LENGTHS = (1, 5, 16, 23, 40, 77, 100, 128, 250, 333, 700, 1000, 1500, 2500, 4000, 7000)
# Each of the first three makes a difference that shows in one kind of reply.
PATCHES = {
    "triton": ("vllm/v1/worker/gpu/sample/gumbel.py", "block_idx, token_id)", "block_idx, 100)"),
    "header": ("flashinfer/data/include/flashinfer/sampling.cuh", "] = sampled_id;", "] = 100;"),
    "pass": (
        "vllm/compilation/passes/pass_manager.py",
        "        compile_range = get_pass_context().compile_range\n",
        "        compile_range = get_pass_context().compile_range\n"
        "        import torch\n"
        "        for node in graph.nodes:\n"
        "            if node.target is torch.ops.aten.exp.default:\n"
        "                node.target = torch.ops.aten.cos.default\n"
        "            if node.target is torch.ops.aten.sigmoid.default:\n"
        "                node.target = torch.ops.aten.cos.default\n",
    ),
    "python": ("vllm/logger.py", "import logging\n", "import logging  # Edited.\n"),
}


def patched(workspace, name, root):
    """A copy of the workspace with one of PATCHES, which is not warmed again."""
    path, old, new = PATCHES[name]
    lane, package = find_lane("vllm"), path.partition("/")[0]
    wheel = lane.release.wheel if package == "vllm" else lane.pin_of("flashinfer-python")
    with zipfile.ZipFile(fetch(wheel)) as archive:
        source = archive.read(path).decode()
    assert old in source
    diff = toy.diff(path, source, source.replace(old, new))
    return workspace.with_patch(root, diff, package.removeprefix("vllm"))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    shared = os.environ.get("WARMED_RECIPES")
    made = Workspace(Path(shared or tmp_path_factory.mktemp("warmed") / "w"))
    made.create(runfile("MODEL").parent)
    with ThreadPoolExecutor() as pool:  # All at once is quicker than each when a test needs it.
        list(pool.map(made.warm, () if shared else RECIPES))
    return made


@pytest.fixture
def start(workspace, tmp_path):
    """Installs a recipe's bundle, and starts it. Its `compiles()` lists what has been compiled."""
    log, home = tmp_path / "compiles", tmp_path / "home"

    @contextmanager
    def run(name, patch=None, **variables):
        workspace.warm(name)
        own = patched(workspace, patch, tmp_path / "patched") if patch else workspace
        environment = own.install(name, tmp_path / "env")
        programs = [path for pattern in COMPILERS for path in environment.site.glob(pattern)]
        log.write_text("")
        for program in programs:
            note_runs(program, log)
        variables["CUDA_CACHE_PATH"] = str(tmp_path / "driver")
        try:
            prefix = without_toolkit(runfile("BWRAP"))
            with own.serving(name, environment, home, prefix, variables) as server:
                try:
                    yield server
                finally:
                    print(server.log)
        finally:
            for program in programs:
                program.with_suffix(".real").replace(program)

    def compiles():
        by_driver = [str(path) for path in tmp_path.glob("driver/*/*/*")]
        return log.read_text().splitlines() + by_driver

    run.compiles, run.home = compiles, home
    return run


def reply(server, prompt, **fields):
    fields = {"model": "model", "temperature": 0, "max_tokens": 24, "ignore_eos": True} | fields
    return server.post("/v1/completions", prompt=prompt, **fields)


def text(server, prompt, **fields):
    return reply(server, prompt, **fields)["choices"][0]["text"]


def ask_at_once(server):
    def ask(length):
        sampling = {"temperature": 0.8, "top_p": 0.95, "top_k": 40} if length % 2 else {}
        return reply(server, [300 + at % 97 for at in range(length)], **sampling)["usage"]

    with ThreadPoolExecutor(len(LENGTHS)) as pool:
        usage = list(pool.map(ask, LENGTHS))
    assert [each["total_tokens"] for each in usage] == [length + 24 for length in LENGTHS]


@pytest.mark.parametrize("name", [*KINDS, "sglang_fp8"])
def test_a_first_start_compiles_nothing(start, name):
    with start(name) as server:
        ask_at_once(server)
    assert f"enginekiln: using the kernel cache of {name}\n" in server.log
    assert start.compiles() == []
    assert ("Directly load AOT compilation" in server.log) == (name in KINDS)


def test_a_read_only_image_serves_its_model_to_any_user_and_compiles_nothing(workspace, tmp_path):
    workspace.warm("fp8")
    workspace.run("image", "fp8", "--arch", workspace.arch, "-o", layout := tmp_path / "image")
    root = (tools := images.Tools()).unpack(layout, tmp_path / "root")
    settings = tools.described(layout, "--config")["config"]
    (log := root / "tmp/compiles").touch()
    for pattern in COMPILERS:
        for program in list(root.glob(f"opt/*/lib/python3.??/site-packages/{pattern}")):
            note_runs(program, log, root)
    (home := tmp_path / "home").mkdir()
    (model,) = (word for word in settings["Entrypoint"] if word.endswith("dense_fp8"))
    options = ["--bind", root / "tmp", "/tmp", "--bind", home, "/cache", "--ro-bind", model, model]
    options += [*driver_options(), "--remount-ro", "/", "--share-net"]
    command = [*settings["Entrypoint"], "--served-model-name", "model"]
    with started(command, {}, images.entering(root, settings, *options)) as server:
        server.wait_until_ready()
        ask_at_once(server)
    print(server.log)
    assert "enginekiln: using the kernel cache of fp8\n" in server.log
    assert not log.read_text()
    assert not list(home.glob("home/.nv/ComputeCache/*/*/*"))
    assert not list(root.glob("tmp/enginekiln-warm-*")), "the recording's own folder"


def test_the_drivers_compiles_become_machine_code(workspace):
    workspace.warm("awq")
    (recording,) = json.loads((workspace.root / "recipes/awq.lock").read_text())["recordings"]
    assert recording["ptx"]


def test_a_warmed_start_gives_the_tokens_of_one_with_no_cache(start):
    replies = []
    for skip in ("0", "1"):
        with start("real", ENGINEKILN_SKIP_KERNEL_CACHE=skip) as server:
            replies.append([text(server, prompt) for prompt in (COUNTING, OPENING)])
        assert bool(start.compiles()) == (skip == "1")
        shutil.rmtree(start.home)
    assert replies[0] == replies[1]
    assert replies[0][0].startswith(" 13, 14, 15")


def test_a_python_edit_runs_no_nvcc(start):
    with start("fp8", "python") as server:
        ask_at_once(server)
    assert "the patches have changed" in server.log
    assert not [line for line in start.compiles() if line.startswith("nvcc")]


@pytest.mark.parametrize("name", ["triton", "pass", "header"])
def test_a_patch_takes_effect_in_spite_of_the_caches(start, name):
    def ask(patch=None):
        with start("real", patch) as server:
            return text(server, COUNTING), text(server, OPENING, temperature=0.8, top_p=0.9)

    greedy, sampled = ask()  # This also leaves the caches of a start in the home folder.
    assert greedy.startswith(" 13, 14, 15")
    new_greedy, new_sampled = ask(name)
    assert (new_greedy == greedy) == (name == "header")
    if name != "pass":
        assert len(set(new_greedy if name == "triton" else new_sampled)) == 1 < len(set(sampled))
