"""What users stored with the released commit opens whole."""

import json
import venv

from support import toy
from support.interface import json_keys
from support.runfiles import install

from enginekiln.executor.address import Address
from enginekiln.executor.settings import Settings
from enginekiln.lanes.lane import Lane

PATCHED = toy.ENGINE.replace("return 1\n", "return -1\n").replace("return 10", "return -10")


def build(project, spec):
    built = project.run("build", spec, "--arch", "sm120", "-o", "out").stdout.strip()
    return toy.members(project.root / built)


def manifest_of(files):
    return json.loads(next(v for k, v in files.items() if k.endswith("/enginekiln.json")))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_lane_loses_no_field(kept):
    path = kept.root / "third_party/lanes/toy.json"
    assert json.loads(path.read_text()).items() <= json.loads(Lane.read(path).render()).items()


def test_a_lane_and_its_series_give_the_files_that_they_gave(kept):
    (old,) = map(toy.members, kept.root.glob("built/*.whl"))
    new = build(kept, "toy")
    assert new["vllm/engine.py"].decode() == PATCHED
    for name in ("engine.py", "added.py", "vendored.py", "_C.abi3.so"):
        assert new[f"vllm/{name}"] == old[f"vllm/{name}"]
    for key in ("upstream", "patches", "patch_set"):
        assert manifest_of(new)[key] == manifest_of(old)[key]
    inner = build(kept, "toy/flashinfer")["flashinfer/engine.py"].decode()
    assert inner == toy.ENGINE.replace("return 3", "return -3")


def test_a_built_wheels_manifest_is_read_whole(kept):
    (wheel,) = kept.root.glob("built/*.whl")
    stored = manifest_of(toy.members(wheel))
    shown = json.loads(kept.run("inspect", wheel, "--json").stdout)
    assert stored.items() <= (shown["manifest"] | {"format": shown["format"]}).items()


def test_a_commit_that_was_not_exported_is_kept_and_exports(kept):
    series = kept.root / "patches/toy"
    before = snapshot(series)
    assert "not exported" in kept.run("upgrade", "toy", "9.1", expect=1).stderr
    kept.run("edit", "toy")
    kept.run("export", "toy")
    after = snapshot(series)
    assert after.pop("series") == before.pop("series") + b"not-exported.patch\n"
    assert after.pop("not-exported.patch").startswith(b"Not exported\n")
    assert after == before
    assert build(kept, "toy")["vllm/engine.py"].decode() == PATCHED.replace("return 5", "return -5")


def test_an_upgrade_whose_conflict_was_resolved_finishes(kept):
    target = json.loads((kept.root / "worktrees/moving.upgrade.json").read_text())["lane"]
    kept.run("export", "moving")
    lane = json.loads((kept.root / "third_party/lanes/moving.json").read_text())
    assert target.items() <= lane.items()
    merged = build(kept, "moving")["vllm/engine.py"].decode()
    assert merged == toy.ENGINE.replace("return 10", "return -100")


def test_an_executors_settings_are_read_whole(kept):
    assert Settings.read(kept.root / "server") == Settings(
        Address("127.0.0.1", 41401),
        tls=True,
        names=("localhost",),
        store_bytes=2 << 30,
        jobs=2,
        gpus=("sm90", "sm120"),
    )
    assert Settings.read(kept.root / "worker") == Settings(
        Address("localhost", 41401), serves=False, tls=True, worker_cache_bytes=500 << 20, jobs=3
    )


def test_reports_on_them_keep_their_keys_and_exit_codes(kept, interface):
    venv.create(kept.root / "venv", symlinks=True)
    (site,), (wheel,) = kept.root.glob("venv/lib/*/site-packages"), kept.root.glob("built/*")
    install(wheel, site)
    for line, old in interface["reports"].items():
        report = json.loads(kept.run(*line.split(), expect=old["code"]).stdout)
        assert set(old["keys"]) - json_keys(report) == set(), line
