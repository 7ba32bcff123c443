"""Times a first CUDA patch to an audited wheel, against compiling its whole extension.

It works on a copy of the checkout. Nothing is compiled before, and only downloads are cached.
"""

import json
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

from patch_edit import median_seconds, on_a_copy, run

from enginekiln.base.folders import cache_folder

# The whole extension has the fewest sources for sm80.
_LANE, _ARCH, _EXTENSION = "vllm", "sm80", "_C_stable_libtorch"
_PATCH = "tests/native/patches/vllm/kernel-body.patch"


def _compile_seconds(profile: Path) -> float:
    events = json.loads(profile.read_bytes())["traceEvents"]
    own = (e for e in events if e.get("args", {}).get("mnemonic") == "CompileJob")
    return float(sum(e["dur"] for e in own if e["cat"] == "action processing")) / 1e6


def _measure(checkout: Path, scratch: Path) -> None:
    for name in ("repository", "tools"):
        (scratch / name).symlink_to(cache_folder() / name)
    os.environ["ENGINEKILN_CACHE"] = str(scratch)
    profile, patches = scratch / "profile.json", checkout / "patches" / _LANE
    bazel = ["tools/bazel", "build", f"--disk_cache={scratch}/actions", f"--profile={profile}"]
    wheel = partial(run, *bazel, f"//:{_LANE}_wheel_{_ARCH}", cwd=checkout)
    words = ("-m", "enginekiln", "build", _LANE, "--arch", _ARCH, "-o", "out")
    command = partial(run, sys.executable, *words, cwd=checkout)

    def report(what: str, seconds: float, in_bazel: bool = True) -> None:
        compiling = f", of which {_compile_seconds(profile):.1f} compiling" if in_bazel else ""
        print(f"{what:34}{seconds:8.1f} s{compiling}", flush=True)

    wheel()
    command()
    patch = Path(shutil.copy(checkout / _PATCH, patches))
    with (patches / "series").open("a") as series:
        series.write(f"{patch.name}\n")
    # This fetches the compilers and the headers, which is not what is timed.
    run(*bazel, "--nobuild", f"//:{_LANE}_wheel_{_ARCH}", cwd=checkout)
    shutil.rmtree(scratch / "cmake")
    patch.write_text(patch.read_text().replace("= 2 *", "= 2  *"))
    report("the first patch, Bazel", median_seconds(wheel, 1))
    shutil.rmtree(scratch / "cmake")
    report("the first patch, command line", median_seconds(command, 1), in_bazel=False)
    patch.write_text(patch.read_text().replace("= 2  *", f"= {time.time():.0f}.f *"))
    report("an edit of it, Bazel", median_seconds(wheel, 1))
    report("an edit of it, command line", median_seconds(command, 1), in_bazel=False)
    ours = max((checkout / "out").iterdir(), key=lambda path: path.stat().st_mtime)
    if (
        ours.read_bytes()
        != (checkout / f"bazel-bin/{_LANE}_wheel_{_ARCH}" / ours.name).read_bytes()
    ):
        sys.exit("the command line and Bazel built different wheels")
    whole = f"@{_LANE}.x86_64.wheel.extensions//:{_LANE}.{_ARCH}.link.{_EXTENSION}"
    objects = partial(run, *bazel, whole, cwd=checkout)
    report(f"all of {_EXTENSION}, Bazel", median_seconds(objects, 1))


if __name__ == "__main__":
    on_a_copy(_measure)
