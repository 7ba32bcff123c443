import json
from pathlib import Path

import pytest
import tomllib

from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import read_lock
from enginekiln.lanes.lane import Lane, lane_files

LOCKS = sorted(Path("third_party").rglob("*.json"))
LANE_LOCKS = sorted(Path("third_party/lanes").rglob("*.json"))


@pytest.mark.parametrize("path", LOCKS, ids=str)
def test_a_lock_names_no_location(path):
    assert "://" not in path.read_text()


@pytest.mark.parametrize("path", LANE_LOCKS, ids=str)
def test_a_lane_is_rewritten_unchanged(path):
    assert Lane.read(path).render() == path.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade enginekiln"),
        ({"wheel": {}}, "lacks the field 'name'"),
        ({"runtime": 3}, "malformed"),
        ({"pruned": ["absent"]}, "absent is in 'pruned'"),
        ({"modules": "norm"}, "not a list of names"),
        ({"replaced": [{"name": "torch"}]}, "malformed"),
    ],
)
def test_a_bad_lane_is_refused(tmp_path, change, message):
    path = tmp_path / "lane.json"
    path.write_text(json.dumps(json.loads(lane_files()["vllm"].read_text()) | change))
    with pytest.raises(InputError, match=message):
        Lane.read(path)


def test_bazel_and_the_package_pin_the_same_compressor():
    (pin,) = read_lock(Path("third_party/toolchains/compressor.json"))
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    assert f"{pin.name}=={pin.version}" in project["dependencies"]


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
@pytest.mark.parametrize("path", lane_files().values(), ids=str)
def test_a_lane_has_a_lock_for_each_cpu_with_only_its_files(path, cpu):
    lock = Lane.read(path).lock_for(cpu)
    files = [pin.file for pin in (lock.release.wheel, *lock.runtime)]
    assert [file for file in files if not file.endswith((f"_{cpu}.whl", "-any.whl"))] == []


@pytest.mark.parametrize("path", LANE_LOCKS, ids=str)
def test_a_lane_locks_wheels_alone_and_one_cuda_toolkit(path):
    lane = Lane.read(path)
    assert all(pin.file.endswith(".whl") for pin in lane.runtime)
    parts = (
        "cuda-runtime",
        "cuda-nvcc",
        "cuda-crt",
        "cuda-cccl",
        "nvvm",
        "cuda-nvrtc",
        "nvjitlink",
    )
    assert len({tuple(lane.pin_of(f"nvidia-{part}").version.split(".")[:2]) for part in parts}) == 1
