"""Times a patch edit to a new image, against one to a new wheel, and weighs its new blobs."""

import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from patch_edit import edit_patch, median_seconds, on_a_copy, run

_EDITS = 9


def _blobs(image: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in (image / "blobs/sha256").iterdir()}


def _compare(
    way: str, checkout: Path, wheel: Sequence[str], image: Sequence[str], out: Path
) -> None:
    builds = [partial(run, *command, cwd=checkout) for command in (wheel, image)]
    for build in builds:
        build()
    seconds: list[list[float]] = [[], []]
    new = []
    for _ in range(_EDITS):
        before = _blobs(out)
        for build, times in zip(builds, seconds, strict=True):
            edit_patch(checkout)
            times.append(median_seconds(build, 1))
        new.append(sum(size for name, size in _blobs(out).items() if name not in before))
    to_wheel, to_image = map(statistics.median, seconds)
    whole = sum(_blobs(out).values())
    print(
        f"{way:12}  wheel {to_wheel:5.2f} s  image {to_image:5.2f} s ({to_image / to_wheel:.2f} "
        f"times as long)  new blobs {max(new) / 1e6:.2f} of {whole / 1e6:.0f} MB",
        flush=True,
    )


def _measure(checkout: Path, scratch: Path) -> None:
    wheel, image = (["tools/bazel", "build", f"//:vllm_{k}_sm120"] for k in ("wheel", "image"))
    _compare("Bazel", checkout, wheel, image, checkout / "bazel-bin/vllm_image_sm120")
    wheel, image = (
        [sys.executable, "-m", "enginekiln", word, "vllm", "--arch", "sm120", "-o", word]
        for word in ("build", "image")
    )
    _compare("Command line", checkout, wheel, image, checkout / "image")


if __name__ == "__main__":
    on_a_copy(_measure)
