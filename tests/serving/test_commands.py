"""`serve --watch`, `test` and `bisect` on real engines, with a real model, as a user runs them.

MODEL names the model's config.json. The downloads come from enginekiln's usual cache. The runs of
`test` start all at once, and take turns only to measure speed. HARMLESS_RUNS sets their number.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import served, toy
from support.runfiles import runfile
from support.serving import COUNTING

from enginekiln.base.folders import project_folder
from enginekiln.lanes.recipe import find_lane
from enginekiln.lanes.releases import open_release

COMMAND = [sys.executable, "-m", "enginekiln"]
HARMLESS_RUNS = int(os.environ.get("HARMLESS_RUNS", "10"))
START_SECONDS = 3600  # The first one may have to build.
# Small enough for a dozen servers on one GPU, and with few CUDA graphs to capture.
SMALL = {
    "vllm": "--gpu-memory-utilization 0.03 --kv-cache-memory-bytes 300000000 --max-num-seqs 16 "
    "--max-model-len 1024",
    "sglang": "--mem-fraction-static 0.8 --max-total-tokens 8192 --max-running-requests 16",
}
REPLY_LINES = {
    "vllm": ("vllm/entrypoints/openai/completion/serving.py", " text=output_text,\n"),
    "sglang": ("python/sglang/srt/entrypoints/openai/serving_completions.py", " text=text,\n"),
}
ACTIVATIONS = "vllm/model_executor/layers/activation.py"
SILU = "        return F.silu(x[..., :d]) * x[..., d:]\n"
STEP = "        outputs, model_executed = self.step_fn()\n"
# It waits for the GPU first, or else the GPU's work would hide the delay.
SLOW_STEP = f"""\
        began = time.perf_counter()
{STEP}\
        self.spent = [*getattr(self, "spent", []), time.perf_counter() - began]
        if len(self.spent) == 32:
            import torch

            torch.cuda.synchronize()
            until, self.spent = time.perf_counter() + sum(self.spent) / 5, []
            while time.perf_counter() < until:
                os.sched_yield()
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A user's repository with a recipe for each engine."""
    folder = tmp_path_factory.mktemp("commands")
    for name in ("third_party/lanes", "patches"):
        shutil.copytree(project_folder() / name, folder / name, copy_function=shutil.copyfile)
    (folder / "recipes").mkdir()
    for lane, words in SMALL.items():
        recipe = {"lane": lane, "model": str(runfile("MODEL").parent), "args": words.split()}
        recipe["env"] = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # It saves each launch an import.
        (folder / f"recipes/small_{lane}.yaml").write_text(json.dumps(recipe))
    return folder


def variables():
    # The engines put sockets in TMPDIR, and a test's own has too long a path for one.
    return os.environ | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "TMPDIR": "/tmp"}


def run(root, *words):
    done = subprocess.run(
        [*COMMAND, *words], cwd=root, env=variables(), capture_output=True, text=True, check=False
    )
    print(*words, "\n", done.stderr[-6000:], done.stdout)
    return done


def edit(path, old, new):
    with open_release(find_lane("vllm").release) as source:
        text = source.get(path).data.decode()
    assert text.count(old) == 1
    return toy.diff(path, text, text.replace(old, new))


def harmless():
    return edit("vllm/v1/engine/core.py", STEP, f"        # Harmless.\n{STEP}")


def scaled():
    return edit(ACTIVATIONS, SILU, SILU[:-1] + " * 1.05\n")


def write_series(root, name, **patches):
    (root / name).mkdir()
    for patch, text in patches.items():
        (root / name / f"{patch}.patch").write_text(text)
    return "--patches", name


@pytest.mark.parametrize("lane", SMALL)
def test_watch_goes_from_a_saved_edit_to_a_changed_reply(root, lane):
    assert not run(root, "edit", lane).returncode
    port, (name, line) = served.free_port(), REPLY_LINES[lane]
    command = [*COMMAND, "serve", f"small_{lane}", "--watch", "--", "--port", port]

    def reply():
        fields = {"model": str(runfile("MODEL").parent), "temperature": 0, "max_tokens": 8}
        answer = served.fetch(port, "/v1/completions", prompt=COUNTING, **fields)
        return answer["choices"][0]["text"]

    with served.in_background(command, root, variables(), root / f"{lane}.log") as serve:
        serve.until_said("Serving at", seconds=START_SECONDS)
        assert (before := reply()).startswith(" 13, 14")
        text = (path := root / "worktrees" / lane / name).read_text()
        assert line in text
        path.write_text(text.replace(line, line.replace(",", " + '!',")))
        saved = time.monotonic()
        serve.until_said("Serving at", 2, START_SECONDS)
        assert reply() == before + "!"
        print(f"{lane}: {time.monotonic() - saved:.1f} s from the edit to the reply")
        print(*(line for line in serve.log.splitlines() if "Serving at" in line), sep="\n")
        serve.end()


def test_test_passes_a_harmless_patch_each_time_and_fails_the_harmful(root):
    slower = edit("vllm/v1/engine/core.py", STEP, SLOW_STEP)
    series = [write_series(root, "harmless", a=harmless())] * HARMLESS_RUNS
    series += [write_series(root, "scaled", a=scaled()), write_series(root, "slower", a=slower)]

    def report(patches):
        done = run(root, "test", "small_vllm", *patches, "--test-files=0", "--json")
        found = json.loads(done.stdout)
        assert done.returncode == (not found["ok"])
        assert not found["failure"]
        checks = found["answers"] | found["speed"]
        return {name: c.get("verdict", "fails") for name, c in checks.items() if not c["ok"]}

    with ThreadPoolExecutor(len(series)) as pool:
        *passes, of_scaled, of_slower = pool.map(report, series)
    assert passes == [{}] * len(passes)
    assert "prefill_logprobs" in of_scaled
    assert "fails" in (of_slower.get("next_token_ms"), of_slower.get("tokens_per_second"))
    assert not {"prefill_logprobs", "decode_logprobs"} & set(of_slower)


def test_a_server_that_takes_the_whole_gpu_by_default_gets_a_verdict(root):
    series = write_series(root, "whole", a=harmless())
    done = run(root, "test", "vllm", *series, "--test-files=0", "--", runfile("MODEL").parent)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["Passed."])


def test_bisect_finds_the_scaled_kernel_among_eight(root):
    patches = {f"p{n}": toy.diff(f"vllm/added_{n}.py", None, "X = 1\n") for n in range(1, 9)}
    series = write_series(root, "eight", **(patches | {"p4": scaled()}))
    test = [*COMMAND, "test", "small_vllm", "--rounds=0", "--test-files=0"]
    done = run(root, "bisect", "small_vllm", *series, "--", *test)
    assert done.stdout == "p4.patch is the first bad patch.\n"


def test_sglang_is_compared_too(root):
    report = json.loads(run(root, "test", "small_sglang", "--json").stdout)
    assert report["ok"], report["failure"]
    assert min(report["speed"]["tokens_per_second"]["patched"][0]) > 0


def test_upstreams_tests_run_on_the_installed_wheel(root):
    """The patch breaks an activation that this model does not use, so only those tests see it."""
    typo = edit(ACTIVATIONS, "return x[..., :d] * F.silu(", "return x[..., :d] * F.sliu(")
    options = "--rounds=0", "--reply-length=4", "--test-files=1", "--test-seconds=60", "--json"
    series = write_series(root, "tested", a=typo)
    done = run(root, "test", "small_vllm", *series, *options, "--", "--enforce-eager")
    found = json.loads(done.stdout)["upstream_tests"]
    assert found["files"] == ["tests/kernels/core/test_activation.py"]
    assert found["regressions"]
    assert all("mul_and_silu" in test for test in found["regressions"])
