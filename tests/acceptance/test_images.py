"""The real image, in the hands of tools that share no code with us. It needs umoci and bwrap."""

import json
import re
import shutil
import subprocess
import sys

from support import images

from enginekiln.gpu import elf
from enginekiln.gpu.elf import is_library

TARGET = "//:vllm_image_sm120"
# The driver, and what only these need: video, clusters, Numba's other thread pool, Tk and NIS.
LEFT_OUT = re.compile(
    r"lib(cuda|nvidia-.*|av\w+|sw\w+|python3.*|fabric|ibverbs|mlx5|rdmacm|mpi|oshmem|pmix|uc[ps]"
    r"|tbb|tcl.*|tk.*|nsl)\.so"
)


def missing_libraries(root):
    files = [path for path in root.rglob("*.so*") if is_library(path.name)]
    needed = set()
    for path in filter(lambda path: not path.is_symlink(), files):
        if path.is_file() and (data := path.read_bytes()).startswith(elf.MAGIC):
            needed.update(elf.dynamic_needs(data).libraries)
    return [name for name in needed - {path.name for path in files} if not LEFT_OUT.match(name)]


def digest_of(layout):
    return json.loads((layout / "index.json").read_text())["manifests"][0]["digest"]


def test_bazel_and_the_cli_give_one_image_that_runs_after_a_registry(clone, tmp_path):
    # The command line shares no result, and no folder, with Bazel.
    expected = (first := clone()).build(TARGET)
    command = ("-m", "enginekiln", "image", "vllm", "--arch", "sm120", "-o", "out")
    first.run(sys.executable, *command, PYTHONPATH=":".join(sys.path))
    first.run("diff", "--recursive", expected, "out")
    shutil.rmtree(first.root / "out")  # Each copy takes 4 GB, so none is kept longer than needed.

    tools, pulled = images.Tools(), tmp_path / "pulled"
    registry = tools.registry(tmp_path / "registry.log")
    try:
        tools.copy(f"oci:{expected}", f"docker://{registry.address}/vllm:v1")
        tools.copy(f"docker://{registry.address}/vllm:v1", f"oci:{pulled}:v1")
    finally:
        registry.stop()
    assert digest_of(pulled) == digest_of(expected)
    first.run("tools/bazel", "clean")

    first.run(
        "umoci", "raw", "unpack", "--rootless", "--image", f"{pulled}:v1", first.root / "root"
    )
    assert missing_libraries(first.root / "root") == []
    settings = tools.described(pulled, "--config")["config"]
    # With no GPU, vLLM must be told a device.
    options = ("--setenv", "VLLM_TARGET_DEVICE", "cpu")
    start = images.entering(first.root / "root", settings, *options)
    printed = subprocess.check_output([*start, *settings["Entrypoint"], "--help"], text=True)
    assert "usage: vllm serve" in printed
