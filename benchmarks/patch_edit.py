"""Times a patch edit to a new wheel, against `wheel unpack`, patch and `wheel pack`.

It works on a copy of the checkout with an empty action cache.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from enginekiln.lanes.recipe import find_lane
from enginekiln.lanes.releases import named_file
from enginekiln.patches.series import read_series

_TARGET = "//:vllm_wheel_sm120"
# sm90 keeps the most code, and sglang-kernel has the largest library.
_LARGEST = ("//:vllm_wheel_sm90", "@sglang.x86_64.wheelhouse//:sglang-kernel.sm90.wheel")
_EDITS, _BASELINES = 9, 3


def run(*command: str | Path, cwd: Path) -> None:
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)


def median_seconds(work: Callable[[], None], runs: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(runs))


def _repack(checkout: Path, scratch: Path) -> Callable[[], None]:
    upstream = named_file(find_lane("vllm").release.wheel)

    def work() -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        run(sys.executable, "-m", "wheel", "unpack", upstream, cwd=folder)
        (tree,) = folder.iterdir()
        for patch in read_series(checkout / "patches/vllm"):
            run("git", "apply", patch.source, cwd=tree)
        run(sys.executable, "-m", "wheel", "pack", tree, cwd=folder)

    return work


def _peak_megabytes(build: subprocess.Popen[bytes]) -> dict[str, float]:
    """Each kind of action's largest resident size, sampled from the kernel's high-water mark."""
    peaks: dict[str, float] = {}
    while build.poll() is None:
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, IndexError):
                command = (process / "cmdline").read_text().split("\0")
                if command[3] == "enginekiln.bazel":
                    kilobytes = re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0]
                    peaks[command[4]] = max(peaks.get(command[4], 0), int(kilobytes) * 1024 / 1e6)
        time.sleep(0.02)
    if build.returncode:
        sys.exit(f"{build.args!r} failed")
    return peaks


def edit_patch(checkout: Path) -> None:
    patch = checkout / "patches/vllm/dflash2-selector-top-k.patch"
    patch.write_text(
        re.sub(r"The one source.*?of", f"The one source {time.time()} of", patch.read_text())
    )


def _measure(checkout: Path, scratch: Path) -> None:
    bazel = ["tools/bazel", "build", f"--disk_cache={scratch}/cache"]

    def build() -> None:
        run(*bazel, _TARGET, cwd=checkout)

    def edit_and_build() -> None:
        edit_patch(checkout)
        build()

    print(f"first build, downloads cached  {median_seconds(build, 1):6.2f} s")
    edit = median_seconds(edit_and_build, _EDITS)
    print(f"no-op build                    {median_seconds(build, _EDITS):6.2f} s")
    baseline = median_seconds(_repack(checkout, scratch), _BASELINES)
    print(f"patch edit                     {edit:6.2f} s")
    print(
        f"unpack, patch, pack            {baseline:6.2f} s  ({baseline / edit:.1f} times as long)"
    )
    largest = subprocess.Popen([*bazel, *_LARGEST], cwd=checkout, stderr=subprocess.DEVNULL)
    for action, megabytes in sorted(_peak_megabytes(largest).items()):
        print(f"peak memory of {action:28} {megabytes:6.0f} MB")


def on_a_copy(measure: Callable[[Path, Path], None]) -> None:
    workspace = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
    # The command line would go back to that folder.
    del os.environ["BUILD_WORKING_DIRECTORY"]
    with tempfile.TemporaryDirectory() as name:
        # An installed command has its bytecode.
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{name}/bytecode"}
        checkout = Path(name, "checkout")
        shutil.copytree(workspace, checkout, ignore=shutil.ignore_patterns(".*git", "bazel-*"))
        try:
            measure(checkout, Path(name))
        finally:
            run("tools/bazel", "clean", "--expunge", cwd=checkout)


if __name__ == "__main__":
    on_a_copy(_measure)
