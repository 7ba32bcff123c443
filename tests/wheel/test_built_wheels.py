"""The wheels that Bazel ships."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.attestation import require_valid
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


def test_sglang_kernel_keeps_a_tenth_of_its_size():
    assert runfile("SGLANG_KERNEL_WHEEL").stat().st_size < 40e6


def test_the_bundle_holds_just_what_its_requirements_pin():
    folder = runfile("VLLM_BUNDLE")
    pinned = set(re.findall(r"--hash=sha256:(\w+)", (folder / "requirements.txt").read_text()))
    assert pinned == set(map(sha256, folder.glob("*.whl")))
    assert {"torch", "triton", "nvidia_cuda_nvcc"} <= {
        p.name.split("-")[0] for p in folder.iterdir()
    }


def test_the_wheelhouse_has_the_built_wheels_and_the_same_pins():
    folder = runfile("VLLM_WHEELHOUSE")
    flashinfer, vllm = sorted(folder.glob("*.whl"))
    assert sha256(vllm) == sha256(runfile("VLLM_WHEEL"))
    validate_record(flashinfer)
    assert "flashinfer/data/aot/sampling/sampling.so" in zipfile.ZipFile(flashinfer).namelist()
    offline = (runfile("VLLM_BUNDLE") / "requirements.txt").read_text()
    online = re.sub(r"(?m)^(--no-index|vllm-prebuilt==.*)\n", "", offline)
    differing = {*(folder / "requirements.txt").read_text().splitlines()} ^ {*online.splitlines()}
    # The bundle has a copy of this wheel, without a file that FlashInfer's has too.
    assert [line.partition("==")[0] for line in differing] == ["torch-c-dlpack-ext"] * 2


def test_no_two_wheels_of_the_bundle_differ_in_a_file():
    checksums = {}
    for wheel in runfile("VLLM_BUNDLE").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                assert checksums.setdefault(member.filename, member.CRC) == member.CRC, member


@pytest.mark.parametrize("variable", ["VLLM_BUNDLE", "VLLM_WHEELHOUSE"])
def test_the_bill_has_what_the_requirements_pin(variable):
    bill, _ = require_valid(folder := runfile(variable))
    pinned = set(re.findall(r"--hash=sha256:(\w+)", (folder / "requirements.txt").read_text()))
    assert {part["hashes"][0]["content"] for part in bill["components"]} == pinned
    (engine,) = (part for part in bill["components"] if part["name"] == "vllm")
    assert engine["pedigree"]["ancestors"][0]["hashes"][0]["content"] == sha256(
        runfile("VLLM_UPSTREAM")
    )
    patches = {patch["diff"]["url"] for patch in engine["pedigree"]["patches"]}
    assert patches == {path.name for path in Path("patches/vllm").glob("*.patch")}


def test_the_installed_package_builds_the_same_bytes(tmp_path):
    project, mirror = tmp_path / "project", tmp_path / "mirror"
    for folder in ("python", "patches", "recipes", "third_party"):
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
