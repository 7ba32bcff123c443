"""What a built wheel sets up when it is imported."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import nvml, toy
from support.runfiles import install

from enginekiln.engines.embedded.jit_isolation import place_caches

ASK = "import json, os, vllm; print(json.dumps(dict(os.environ)))"
PARTS = ("nvidia_cuda_runtime", "nvidia_cuda_nvcc", "nvidia_cuda_crt", "nvidia_nvvm")


def site_with(project, name, value):
    project.write_series(fix=toy.engine_diff("return 1\n", f"return {value}\n"))
    return install(project.build(), project.root / name)


def variables_after_import(site, **variables):
    given = {"PYTHONPATH": str(site), "HOME": str(site.parent), "PATH": "/nowhere"} | variables
    return json.loads(subprocess.check_output([sys.executable, "-c", ASK], env=given))


@pytest.mark.parametrize(
    "given", [{}, {"VLLM_CACHE_ROOT": "~/mounted"}, {"XDG_CACHE_HOME": "/xdg"}]
)
def test_each_patch_set_has_its_own_cache(project, given):
    first, second = site_with(project, "first", 100), site_with(project, "second", 200)
    parent = variables_after_import(first, **given)
    root = parent["VLLM_CACHE_ROOT"]
    usual = "/xdg/vllm" if "XDG_CACHE_HOME" in given else "mounted" if given else ".cache/vllm"
    assert Path(root).is_relative_to(project.root / usual)
    assert variables_after_import(first, **parent)["VLLM_CACHE_ROOT"] == root
    inherited = variables_after_import(second, **given | {"VLLM_CACHE_ROOT": root})
    assert (
        inherited["VLLM_CACHE_ROOT"]
        == variables_after_import(second, **given)["VLLM_CACHE_ROOT"]
        != root
    )
    (first / "flashinfer_python-1.0+sm120.p0123456789.m01234567.dist-info").mkdir()
    assert variables_after_import(first, **given)["VLLM_CACHE_ROOT"] != root


def test_what_no_patch_can_change_stays_where_it_is(project):
    first, second = (variables_after_import(site_with(project, f"{n}", n)) for n in (100, 200))
    moved = {name for name in first if first[name] != second[name]}
    assert moved == {"PYTHONPATH", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"}
    assert first["TRITON_CACHE_DIR"] == str(project.root / ".cache/vllm/triton")


def test_sglangs_table_and_kernels_outlast_an_edit(tmp_path):
    first, second = {"HOME": "/home"}, {"HOME": "/home"}
    place_caches("sglang", "p0000000001", tmp_path, first)
    place_caches("sglang", "p0000000002", tmp_path, second)
    moved = {name for name in first if first[name] != second[name]}
    assert moved == {"SGLANG_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"}
    assert first["SGLANG_QWEN4_PLE_FILE_DIR"].endswith("/.cache/sglang/ple")


def test_old_patch_sets_are_pruned_unless_a_server_uses_them(project):
    folder = project.root / ".cache/vllm/enginekiln-patched"
    old = [folder / f"p{number:010}" for number in range(7)]
    for age, path in enumerate([*old, folder / "mine"]):
        (path / "kernels").mkdir(parents=True)
        os.utime(path, (1000 - age, 1000 - age))
    fcntl.flock(held := os.open(old[6], os.O_RDONLY), fcntl.LOCK_SH)
    new = Path(variables_after_import(site_with(project, "site", 100))["VLLM_CACHE_ROOT"])
    os.close(held)
    assert set(folder.iterdir()) == {new, *old[:4], old[6], folder / "mine"}


def test_vllm_asks_no_server_unless_its_kernels_are_downloads(site):
    given = {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}", "HOME": str(site.parent)}
    given["ENGINEKILN_SKIP_GPU_CHECK"] = "1"
    for gpu, expected in {90: "1", 120: "1", 100: None}.items():
        command = [sys.executable, "-c", nvml.program([gpu], ASK)]
        variables = json.loads(subprocess.check_output(command, env=given))
        assert variables.get("VLLM_HAS_FLASHINFER_CUBIN") == expected


def test_an_unpatched_wheel_keeps_the_usual_cache(project):
    project.write_series()
    site = install(project.build(), project.root / "site")
    assert "VLLM_CACHE_ROOT" not in variables_after_import(site)


def toolkit(folder, library):
    for name in ("bin/nvcc", library):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(0o755)
    return folder


@pytest.fixture
def site(project):
    site = site_with(project, "site", 100)
    toolkit(site / "nvidia/cu99", "lib/libcudart.so.99")
    for part in PARTS:
        (site / f"{part}-99.0.1.dist-info").mkdir()
    return site


def test_pips_nvcc_is_laid_out_as_link_lines_expect(site):
    old = toolkit(site.parent / "host", "lib64/libcudart.so.12")
    home = Path(variables_after_import(site, PATH=str(old / "bin"))["CUDA_HOME"])
    assert (home / "bin/nvcc").samefile(site / "nvidia/cu99/bin/nvcc")
    assert (home / "lib64/libcudart.so").samefile(site / "nvidia/cu99/lib/libcudart.so.99")
    assert str(home / "bin") in variables_after_import(site)["PATH"].split(":")


def test_the_users_toolkit_and_a_fitting_one_of_the_hosts_come_first(site):
    assert variables_after_import(site, CUDA_HOME="/mine")["CUDA_HOME"] == "/mine"
    host = toolkit(site.parent / "host", "lib64/libcudart.so.99")
    assert "CUDA_HOME" not in variables_after_import(site, PATH=str(host / "bin"))


def test_an_nvcc_that_does_not_match_its_headers_is_not_offered(site):
    (site / "nvidia_cuda_nvcc-99.0.1.dist-info").rename(site / "nvidia_cuda_nvcc-99.5.1.dist-info")
    assert "CUDA_HOME" not in variables_after_import(site)


def test_a_home_that_cannot_be_written_does_not_stop_the_import(site):
    assert variables_after_import(site, HOME="/dev/null")["CUDA_HOME"] == str(site / "nvidia/cu99")
