"""The wheels that Bazel ships."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support.runfiles import install, runfile, validate_record


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def test_vllm_has_a_valid_record_and_half_the_size():
    wheel = runfile("VLLM_WHEEL")
    validate_record(wheel)
    assert wheel.stat().st_size <= runfile("VLLM_UPSTREAM").stat().st_size / 2


def test_vllm_differs_from_upstream_only_where_its_manifest_says():
    def summary(archive):
        entries = (
            e for e in archive.infolist() if not e.is_dir() and ".dist-info" not in e.filename
        )
        return {(e.filename, e.CRC, e.external_attr >> 16 & 0o100) for e in entries}

    with (
        zipfile.ZipFile(runfile("VLLM_WHEEL")) as ours,
        zipfile.ZipFile(runfile("VLLM_UPSTREAM")) as stock,
    ):
        changed = {name for name, *_ in summary(ours) ^ summary(stock)}
        manifest = json.loads(ours.read(next(n for n in ours.namelist() if "enginekiln.json" in n)))
    assert changed == {file["path"] for file in manifest["changed_files"]}


def test_the_sglang_wheelhouse_locks_its_own_wheels_and_the_runtime():
    folder = runfile("SGLANG_WHEELHOUSE")
    lines = (folder / "requirements.txt").read_text().splitlines()
    wheels = sorted(folder.glob("*.whl"))
    assert [wheel.name.split("-")[0] for wheel in wheels] == ["sglang", "sglang_kernel"]
    for wheel in wheels:
        name, version = wheel.name.split("-")[:2]
        assert f"{name.replace('_', '-')}=={version} --hash=sha256:{sha256(wheel)}" in lines
    assert wheels[1].stat().st_size < 40e6
    pinned = {line.partition("==")[0] for line in lines if " --hash=sha256:" in line}
    assert {"torch", "triton", "flashinfer-python"} <= pinned


def test_the_installed_package_builds_the_same_bytes(tmp_path):
    project, mirror = tmp_path / "project", tmp_path / "mirror"
    for folder in ("python", "patches", "third_party"):
        shutil.copytree(folder, project / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(file, project)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=project, check=True
    )
    site = install(next(project.glob("dist/*.whl")), tmp_path / "site")
    shutil.rmtree(project)
    mirror.mkdir()
    for file in map(runfile, ("VLLM_UPSTREAM", "VLLM_SDIST")):
        (mirror / file.name).symlink_to(file)
    libraries = [p for p in os.environ["PYTHONPATH"].split(":") if Path(p).name == "site"]
    environment = {
        "ENGINEKILN_CACHE": tmp_path / "cache",
        "ENGINEKILN_GIT": os.environ["ENGINEKILN_GIT"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_FIND_LINKS": mirror,
        "PIP_NO_INDEX": "1",
        "PYTHONPATH": ":".join([str(site), *libraries]),
    }
    command = [sys.executable, site / "bin/enginekiln", "build", "vllm", "--arch=120", "-o", "out"]
    subprocess.run(command, cwd=mirror, env=environment, check=True)
    expected = runfile("VLLM_WHEEL")
    assert sha256(mirror / "out" / expected.name) == sha256(expected)
