"""The real `sglang` image, with RDMA and FFmpeg. It compiles the lane's modules."""

import json
import shutil
import subprocess
import sys

import pytest
from support import images

from enginekiln.base import atomic
from enginekiln.gpu import elf

DECLARE_NO_LICENCE = {
    *("cuda-toolkit", "kernels-data", "nvshmem4py-cu13", "sentencepiece"),
    "sglang-prebuilt",  # Our prebuilt modules.
}
IMPORTS = """
import ctypes, subprocess
import sglang.srt.server_args, torch, torchcodec.decoders
subprocess.check_call("ffmpeg -v error -f lavfi -i testsrc=duration=1:rate=7 /tmp/a.mp4".split())
print(tuple(torchcodec.decoders.VideoDecoder("/tmp/a.mp4")[:].shape))
print(hasattr(ctypes.CDLL("libibverbs.so.1"), "ibv_get_device_list"))
"""


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.delenv("BUILD_WORKING_DIRECTORY", raising=False)  # The command would run there.
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/video.yaml").write_text(
        "lane: sglang\nimage: {packages: [ffmpeg, rdma-core]}"
    )
    for words in ("pin video", "image video --arch sm90 -o image"):
        subprocess.run(
            [sys.executable, "-m", "enginekiln", *words.split()], cwd=tmp_path, check=True
        )
    yield tmp_path / "image"
    shutil.rmtree(tmp_path)


def newest_glibc_needed(folder):
    """Wheels' tags say which glibc they need, and this checks that those are true."""
    paths = (p for p in folder.rglob("*.so*") if p.is_file() and not p.is_symlink())
    files = (data for path in paths if (data := path.read_bytes()).startswith(elf.MAGIC))
    needs = {name for data in files for name in elf.dynamic_needs(data).symbol_versions}
    return max(int(name.split(".")[1]) for name in needs if name.startswith("GLIBC_2."))


def unpack(layout, root):
    """Each layer is deleted once it is unpacked, which saves gigabytes."""
    root.mkdir()
    for name in json.loads((layout / "manifest.json").read_text())[0]["Layers"]:
        listed = subprocess.check_output(["tar", "-xvpzf", layout / name, "-C", root], text=True)
        for whiteout in (root / path for path in listed.splitlines() if "/.wh." in path):
            atomic.remove(whiteout.with_name(whiteout.name.removeprefix(".wh.")))
            whiteout.unlink()
        (layout / name).unlink()
    return root


def test_it_starts_its_server_decodes_video_and_lists_the_licences(layout, tmp_path):
    settings = images.Tools().described(layout, "--config")["config"]
    start = images.entering(root := unpack(layout, tmp_path / "root"), settings)

    def run(*words):
        return subprocess.check_output([*start, *settings["Entrypoint"], *words], text=True)

    assert "--model-path" in run("--help")
    assert run("python3", "-c", IMPORTS).splitlines()[-2:] == ["(7, 3, 240, 320)", "True"]
    assert newest_glibc_needed(root / "opt") <= 34
    components = json.loads((layout / "sbom.cdx.json").read_text())["components"]
    assert {part["name"] for part in components if "licenses" not in part} <= DECLARE_NO_LICENCE
