"""A recorded Inductor kernel reads and writes its tuning result here, on the real torch."""

import json
import os
import subprocess
import sys

from enginekiln.engines import embedded

START = """
import pickle, runpy, sys
{before}
if sys.argv[1]:
    runpy.run_path(sys.argv[1])["install"]()
from torch._inductor.runtime.autotune_cache import AutotuneCache
from triton import Config

for kernel in sys.argv[2:]:
    cache = pickle.loads(pickle.dumps(AutotuneCache.create({{}}, kernel, "configs")))
    found = cache._read()
    print(found and found["XBLOCK"])
    if not found:
        cache.save(Config({{"XBLOCK": 64}}), 1)
"""


def start(cache, *kernels, hook=True, before=""):
    """Load kernels with these recorded paths, tune those with no result, and list the results."""
    words = ["-c", START.format(before=before), embedded.path("tuning_paths") if hook else ""]
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    command = [sys.executable, *words, *kernels]
    return subprocess.check_output(command, env=variables, text=True).split()


def test_the_recordings_folder_is_neither_read_nor_made(tmp_path):
    recording, here, own = (
        tmp_path / "enginekiln-warm-x/inductor",
        tmp_path / "here",
        tmp_path / "own",
    )
    assert start(recording, recording / "ab/cab.py", hook=False) == ["None"]
    recording.rename(here)
    recording.parent.rmdir()
    kernels = recording / "ab/cab.py", recording / "cd/ccd.py", own / "ef/cef.py"
    assert start(here, *kernels) == ["64", "None", "None"]
    assert start(here, *kernels, before="import torch._inductor.remote_cache") == ["64"] * 3
    assert not recording.parent.exists()
    for folder in (here / "cd", own / "ef"):
        (result,) = folder.glob("*.best_config")
        assert json.loads(result.read_text())["XBLOCK"] == 64
