"""The files that users stored with each released commit still open, with nothing lost."""

import json
import venv

import pytest
from support import toy
from support.interface import json_keys
from support.runfiles import install

from enginekiln.executor.address import Address
from enginekiln.executor.settings import Settings
from enginekiln.lanes.lane import Lane

LATEST = pytest.mark.parametrize("stored", ["46859d1"], indirect=True)
PATCHED = toy.ENGINE.replace("return 1\n", "return -1\n").replace("return 10", "return -10")


def build(project, spec):
    built = project.run("build", spec, "--arch", "sm120", "-o", "out").stdout.strip()
    return toy.members(project.root / built)


def manifest_of(files):
    return json.loads(next(v for k, v in files.items() if k.endswith("/enginekiln.json")))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_lane_loses_no_field(stored):
    paths = list(stored.root.glob("third_party/lanes/**/*.json"))
    assert len(paths) >= 2
    for path in paths:
        assert json.loads(path.read_text()).items() <= json.loads(Lane.read(path).render()).items()


@LATEST
def test_a_lane_with_overrides_builds_the_same_wheel_for_both_cpus(stored):
    (old,) = stored.root.glob("custom/*.whl")
    new = stored.wheel("custom", arch="sm90,sm120")
    assert new.name == old.name
    for key in ("arch", "upstream", "packages"):
        assert toy.manifest(new)[key] == toy.manifest(old)[key]
    assert stored.wheel("custom", "--cpu", "aarch64").name.endswith("_aarch64.whl")


@LATEST
@pytest.mark.parametrize("lane", ["installed", "fork"])
def test_a_pinned_environment_or_folder_still_has_its_pinned_hash(stored, lane):
    assert build(stored, lane)["vllm/engine.py"].decode() == toy.ENGINE.replace(
        "return 10", "return 100"
    )


def test_a_lane_and_its_series_give_the_files_that_they_gave(stored):
    (old,) = map(toy.members, stored.root.glob("built/*.whl"))
    new = build(stored, "toy")
    assert new["vllm/engine.py"].decode() == PATCHED
    for name in ("engine.py", "added.py", "vendored.py", "_C.abi3.so"):
        assert new[f"vllm/{name}"] == old[f"vllm/{name}"]
    for key in ("upstream", "patches", "patch_set"):
        assert manifest_of(new)[key] == manifest_of(old)[key]
    inner = build(stored, "toy/flashinfer")["flashinfer/engine.py"].decode()
    assert inner == toy.ENGINE.replace("return 3", "return -3")


def test_a_built_wheels_manifest_is_read_whole(stored):
    (wheel,) = stored.root.glob("built/*.whl")
    manifest = manifest_of(toy.members(wheel))
    shown = json.loads(stored.run("inspect", wheel, "--json").stdout)
    assert manifest.items() <= (shown["manifest"] | {"format": shown["format"]}).items()


def test_a_commit_that_was_not_exported_is_kept_and_exports(stored):
    series = stored.root / "patches/toy"
    before = snapshot(series)
    assert "not exported" in stored.run("upgrade", "toy", "9.1", expect=1).stderr
    stored.run("edit", "toy")
    stored.run("export", "toy")
    after = snapshot(series)
    assert after.pop("series") == before.pop("series") + b"not-exported.patch\n"
    assert after.pop("not-exported.patch").startswith(b"Not exported\n")
    assert after == before
    assert build(stored, "toy")["vllm/engine.py"].decode() == PATCHED.replace(
        "return 5", "return -5"
    )


def test_an_upgrade_whose_conflict_was_resolved_finishes(stored):
    target = json.loads((stored.root / "worktrees/moving.upgrade.json").read_text())["lane"]
    stored.run("export", "moving")
    lane = json.loads((stored.root / "third_party/lanes/moving.json").read_text())
    assert target.items() <= lane.items()
    merged = build(stored, "moving")["vllm/engine.py"].decode()
    assert merged == toy.ENGINE.replace("return 10", "return -100")


def test_an_executors_settings_are_read_whole(stored):
    port = {"f822e0c": 41401, "46859d1": 35489}[stored.recorded_by]
    assert Settings.read(stored.root / "server") == Settings(
        Address("127.0.0.1", port),
        tls=True,
        names=("localhost",),
        store_bytes=2 << 30,
        jobs=2,
        gpus=("sm90", "sm120"),
    )
    assert Settings.read(stored.root / "worker") == Settings(
        Address("localhost", port), serves=False, tls=True, worker_cache_bytes=500 << 20, jobs=3
    )


@LATEST
def test_reports_on_them_keep_their_keys_and_exit_codes(stored, interface):
    venv.create(stored.root / "venv", symlinks=True)
    (site,), (wheel,) = stored.root.glob("venv/lib/*/site-packages"), stored.root.glob("built/*")
    install(wheel, site)
    for line, old in interface["reports"].items():
        report = json.loads(stored.run(*line.split(), expect=old["code"]).stdout)
        assert set(old["keys"]) - json_keys(report) == set(), line
