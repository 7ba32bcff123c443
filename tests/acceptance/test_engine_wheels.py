"""Engine wheels, wheelhouses and bundles of the real lanes, from Bazel and the command line."""

import filecmp
import hashlib
import json
import os
import sys
import zipfile

import pytest

from enginekiln.gpu.elf import is_library
from enginekiln.gpu.nvidia import fatbin
from enginekiln.lanes.recipe import find_lane
from enginekiln.lanes.releases import named_file

WHEEL = "//:vllm_wheel_sm120"


def images_of(wheel):
    found = set()
    with zipfile.ZipFile(wheel) as archive:
        for name in filter(is_library, archive.namelist()):
            data = archive.read(name)
            for container in fatbin.containers(data, name):
                codes = (data[image.span.start : image.span.stop] for image in container.images)
                found |= {(name, container.offset, hashlib.sha256(c).digest()) for c in codes}
    return found


def test_checkouts_and_installed_clis_give_the_same_bytes(clone, tmp_path):
    first, second = clone("first"), clone("elsewhere/second checkout", cached=False)
    expected = first.build(WHEEL)
    assert filecmp.cmp(second.build(WHEEL), expected, shallow=False)
    for name, source in {"package": first.root, "git": f"git+{first.root.as_uri()}"}.items():
        home = tmp_path / name
        first.run("python3", "-m", "venv", home)
        first.run(home / "bin/pip", "install", source)
        command = (home / "bin/enginekiln", "build", "vllm", "--arch", "sm120", "-o", "out")
        first.run(*command, cwd=home, ENGINEKILN_CACHE=home / "cache")
        assert filecmp.cmp(home / "out" / expected.name, expected, shallow=False)


def test_a_wheel_for_two_gpus_has_the_code_of_each_ones_own(clone):
    checkout, upstream = clone(), named_file(find_lane("vllm").release.wheel)
    both = checkout.build("//:vllm_wheel_several", "--archs=sm89,sm120")
    own = [images_of(checkout.build(f"//:vllm_wheel_{arch}")) for arch in ("sm89", "sm120")]
    assert images_of(both) == own[0] | own[1] != own[0]
    assert both.stat().st_size < upstream.stat().st_size


@pytest.mark.parametrize("lane", ["vllm_0_22", "sglang"])
def test_bazel_and_the_cli_give_the_same_bundle(clone, lane):
    checkout = clone()
    expected = checkout.build(f"//:{lane}_bundle_sm90")
    command = ("-m", "enginekiln", "bundle", lane, "--arch", "sm90", "-o", "out")
    checkout.run(sys.executable, *command, PYTHONPATH=":".join(sys.path))
    checkout.run("diff", "--recursive", expected, "out")


@pytest.mark.parametrize(
    ("lane", "tool"), [("vllm", "pip"), ("vllm_0_22", "uv"), ("vllm_0_35", "uv")]
)
def test_a_wheelhouse_installs_in_one_command(clone, lane, tool):
    checkout = clone()
    requirements = checkout.build(f"//:{lane}_wheelhouse_sm90") / "requirements.txt"
    venv = checkout.root / "venv"
    checkout.run(os.environ.get("PYTHON_3_12", "python3.12"), "-m", "venv", venv)
    uv = [sys.executable, "-m", "uv", "--no-cache", "pip", "install", "--python", venv]
    install = uv if tool == "uv" else [venv / "bin/pip", "install", "--no-cache-dir"]
    checkout.run(*install, "-r", requirements, PYTHONPATH=os.environ["PYTHONPATH"] * (tool == "uv"))
    checkout.run(venv / "bin/pip", "check")
    # Without a GPU, vLLM's command line must be told a device; 0.22 has no way to tell it.
    if lane != "vllm_0_22":
        version = checkout.run(venv / "bin/vllm", "--version", VLLM_TARGET_DEVICE="cpu").stdout
        assert "+sm90.p" in version


def test_a_lane_is_fetched_alone_and_then_builds_offline(clone, tmp_path):
    checkout = clone()
    cache = f"--repository_cache={tmp_path}/downloads"
    checkout.build("//:sglang_wheel_sm90", cache)
    external = checkout.root / "bazel-out/../../../external"
    assert not list(external.glob("vllm*"))
    offline = clone("offline", cached=False)
    command = ("unshare", "-rn", "tools/bazel", "--batch", "build", cache, "//:sglang_wheel_sm90")
    offline.run(*command, ENGINEKILN_HOST_PYTHON="false")


def test_bad_input_stops_bazel_without_a_traceback(clone):
    checkout = clone()
    patch = checkout.root / "patches/sglang/sm120-extra-kv-cache-split.patch"
    lane = checkout.root / "third_party/lanes/sglang.json"
    pinned = json.loads(lane.read_text())["wheel"]["sha256"]
    for path, text, cause in [
        (
            patch,
            patch.read_text().replace("     output = q2.new_empty", "     out = q2.empty"),
            "hunk 1",
        ),
        (patch, "", "is empty"),
        (patch.with_name("stray.patch"), patch.read_text(), "stray.patch is not in"),
        (lane, lane.read_text().replace(pinned, "0" * 64), f"its sha256 is {pinned}"),
        (lane, "{", "sglang.json is malformed"),
    ]:
        path.write_text(text)
        output = checkout.run("tools/bazel", "build", "//:sglang_wheel_sm120", expect=1).stderr
        assert cause in output
        assert "Traceback" not in output
        assert not list(checkout.root.glob("bazel-bin/sglang_wheel_sm120/*"))
        checkout.run("git", "stash", "--include-untracked")
    checkout.build("//:sglang_wheel_sm120")
