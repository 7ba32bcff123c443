import filecmp
import json
import os
import sys

import pytest

WHEEL = "//:vllm_wheel_sm120"


def test_checkouts_and_installed_clis_give_the_same_bytes(clone, tmp_path):
    first, second = clone("first"), clone("elsewhere/second checkout")
    expected = first.build(WHEEL)
    assert filecmp.cmp(second.build(WHEEL), expected, shallow=False)
    for name, source in {"package": first.root, "git": f"git+{first.root.as_uri()}"}.items():
        home = tmp_path / name
        first.run("python3", "-m", "venv", home)
        first.run(home / "bin/pip", "install", source)
        command = (home / "bin/enginekiln", "build", "vllm", "--arch", "sm120", "-o", "out")
        first.run(*command, cwd=home, ENGINEKILN_CACHE=home / "cache")
        assert filecmp.cmp(home / "out" / expected.name, expected, shallow=False)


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
    requirements = checkout.build(f"//:{lane}_wheelhouse_sm120") / "requirements.txt"
    venv = checkout.root / "venv"
    checkout.run(os.environ.get("PYTHON_3_12", "python3.12"), "-m", "venv", venv)
    uv = [sys.executable, "-m", "uv", "--no-cache", "pip", "install", "--python", venv]
    install = uv if tool == "uv" else [venv / "bin/pip", "install", "--no-cache-dir"]
    checkout.run(*install, "-r", requirements, PYTHONPATH=os.environ["PYTHONPATH"] * (tool == "uv"))
    checkout.run(venv / "bin/pip", "check")
    # Without a GPU, vLLM's command line must be told a device; 0.22 has no way to tell it.
    if lane != "vllm_0_22":
        version = checkout.run(venv / "bin/vllm", "--version", VLLM_TARGET_DEVICE="cpu").stdout
        assert "+sm120.p" in version


def test_a_lane_is_fetched_alone_and_then_builds_offline(clone, tmp_path):
    checkout = clone()
    cache = f"--repository_cache={tmp_path}/downloads"
    checkout.build("//:sglang_wheel_sm90", cache)
    external = checkout.root / "bazel-out/../../../external"
    assert not list(external.glob("vllm*"))
    offline = clone("offline")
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
        (lane, "{", "is not JSON"),
        (patch.parent / "fixes/more.patch", "", "fixes/more.patch would be left out"),
    ]:
        if not path.parent.exists():
            path.parent.mkdir()
            patch.with_name("series").unlink()
        path.write_text(text)
        output = checkout.run("tools/bazel", "build", "//:sglang_wheel_sm120", expect=1).stderr
        assert cause in output
        assert "Traceback" not in output
        assert not list(checkout.root.glob("bazel-bin/sglang_wheel_sm120/*"))
        checkout.run("git", "stash", "--include-untracked")
    checkout.build("//:sglang_wheel_sm120")
