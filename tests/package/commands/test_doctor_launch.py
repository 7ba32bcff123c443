"""Tests the doctor's checks of compilers and kernels, on small installs with stub programs."""

import compileall
import json
import os
import shutil
import struct
import sys
import venv
from pathlib import Path

import pytest
from support import nvml

from enginekiln.doctor.environment import Environment, find_environment
from enginekiln.doctor.examination import examine
from enginekiln.engines import ENGINES, guard
from enginekiln.gpu.arch import parse_arch

# The marks by which three generations of flashinfer/jit/env.py differ.
RAISES = """
os.getenv("FLASHINFER_DISABLE_VERSION_CHECK"), cache_version.startswith(flashinfer_version)
"flashinfer-cubin version ({a})", "flashinfer-jit-cache version ({b})"
"""
FOLDER_FIRST = RAISES + '"overrides the installed flashinfer-cubin"\n'
IGNORES = FOLDER_FIRST.replace(".startswith(flashinfer_version)", "") + (
    '"Ignoring incompatible flashinfer-cubin", "Ignoring incompatible flashinfer-jit-cache"\n'
    "get_jit_cache_providers()\n"
)
ATTENTION = ("batch_prefill_bf16", "batch_decode_bf16")
PIPS_PARTS = ("nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm")


def library(section, content):
    names = b"\0.shstrtab\0" + section.encode() + b"\0"
    header = bytearray(b"\x7fELF\x02\x01".ljust(64, b"\0"))
    struct.pack_into("<Q", header, 0x28, 64 + len(names) + len(content))
    struct.pack_into("<3H", header, 0x3A, 64, 2, 0)
    rows = [(1, 3, 64, len(names)), (11, 1, 64 + len(names), len(content))]
    return header + names + content + b"".join(struct.pack("<II16xQQ24x", *row) for row in rows)


def write(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def program(path, body=""):
    write(path, f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def toolkit(home, version="13.0", archs=(80, 90, 100, 120, 121)):
    listed = " ".join(f"compute_{number}" for number in archs)
    body = f'[ "$1" = --version ] && echo "release {version}, V{version}.1" || echo {listed}'
    program(home / "bin/nvcc", body)


class Host:
    """vLLM with nothing prebuilt, and every tool that it needs."""

    def __init__(self, root, monkeypatch):
        self.root, self.site, self.bin = root, root / "site", root / "host/bin"
        self.set, self.unset = monkeypatch.setenv, monkeypatch.delenv
        for name in list(os.environ):
            if name.startswith(("CUDA", "FLASHINFER", "VLLM", "PYTHONPYCACHE")):
                self.unset(name)
        for name in ("CC", "CXX", "CPATH", "C_INCLUDE_PATH"):
            self.unset(name, raising=False)
        self.set("PATH", str(self.bin))
        which = shutil.which

        def only_ours(name, path=None):
            found = which(name, path=path)
            return found if found and Path(found).is_relative_to(root) else None

        monkeypatch.setattr("shutil.which", only_ours)
        monkeypatch.setattr("ctypes.CDLL", nvml.FakeNvml([]).load)
        monkeypatch.setattr("enginekiln.doctor.examination.lane_files", dict)
        toolkit(root / "host")
        for name in ("gcc", "c++", "ninja"):
            program(self.bin / name)
        write(root / "include/Python.h")
        self.install("vllm", "9.0")
        self.install("triton", "3.0")
        self.install_torch("13.0")
        self.install("flashinfer-python", "0.6.1+sm90.stock.m1234abcd")
        write(self.site / "flashinfer/_build_meta.py", '__version__ = "0.6.1"\n')
        self.set_rules(RAISES)

    def install(self, name, version):
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        self.remove(name)
        write(self.site / f"{name.replace('-', '_')}-{version}.dist-info/METADATA", text)

    def remove(self, name):
        for info in self.site.glob(f"{name.replace('-', '_')}-*.dist-info"):
            shutil.rmtree(info)

    def install_torch(self, cuda):
        self.install("torch", "2.13.0")
        write(self.site / "torch/version.py", f"cuda = {cuda!r}\n")

    def install_pips_nvcc(self):
        toolkit(self.site / "nvidia/cu13")
        for name in PIPS_PARTS:
            self.install(name, "13.0.88")

    def use_sglang(self):
        self.remove("vllm")
        self.install("sglang", "9.0")

    def set_rules(self, source):
        write(self.site / "flashinfer/jit/env.py", source)

    def add_guards(self, engine, patch_set="stock", changes_kernels=False):
        for path, source in guard.jit_modules(ENGINES[engine], patch_set, changes_kernels).items():
            write(self.site / path, source)

    def prebuild(self, *names):
        for name in names:
            write(self.site / f"flashinfer/data/aot/{name}/{name}.so")

    def findings(self, check, arch="sm120", lock=None):
        version = "{}.{}.{}".format(*sys.version_info)
        folders = str(self.root / "scripts"), str(self.root / "include")
        environment = Environment.of("python", [str(self.site)], version, *folders)
        found = examine(environment, None, lock, arch and parse_arch(arch))
        return [finding for finding in found if finding.check == check]

    def levels(self, check, arch="sm120"):
        return [finding.level for finding in self.findings(check, arch)]

    def error(self, check, arch="sm120", lock=None):
        (finding,) = self.findings(check, arch, lock)
        assert finding.level == "error"
        return str(finding)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


@pytest.fixture
def no_nvcc(host):
    (host.bin / "nvcc").unlink()
    return host


@pytest.mark.parametrize(
    ("rules", "part", "version", "variable", "levels"),
    [
        (RAISES, "cubin", "0.6.1", None, []),
        (RAISES, "cubin", "0.6.0", None, ["error"]),
        (RAISES, "cubin", "0.6.1+cu130", None, ["error"]),
        (RAISES, "cubin", "0.6.0", "FLASHINFER_DISABLE_VERSION_CHECK", ["warning"]),
        (RAISES, "cubin", "0.6.0", "FLASHINFER_CUBIN_DIR", ["error"]),
        (FOLDER_FIRST, "cubin", "0.6.0", "FLASHINFER_CUBIN_DIR", []),
        (IGNORES, "cubin", "0.6.0", None, ["warning"]),
        ("NO_CHECK = 1\n", "cubin", "0.6.0", None, []),
        (RAISES, "jit-cache", "0.6.1+cu130", None, []),
        (RAISES, "jit-cache", "0.6.0+cu130", None, ["error"]),
        (RAISES, "jit-cache", "0.6.18+cu130", None, []),
        (IGNORES, "jit-cache", "0.6.18+cu130", None, ["warning"]),
        (IGNORES, "jit-cache", "0.6.1+cu130", None, []),
    ],
    ids=lambda value: "rules" if "\n" in str(value) else None,
)
def test_kernel_packages_are_judged_by_the_installed_flashinfers_rules(
    host, rules, part, version, variable, levels
):
    host.set_rules(rules)
    host.install(f"flashinfer-{part}", version)
    if variable:
        host.set(variable, "1")
    found = host.findings("flashinfer")
    assert [finding.level for finding in found] == levels
    assert all(f"flashinfer-{part} {version}" in finding.problem for finding in found)


def test_a_jit_cache_is_prebuilt_until_a_patch_hides_it(no_nvcc):
    no_nvcc.install("flashinfer-jit-cache", "0.6.1+cu130")
    no_nvcc.add_guards("flashinfer-python", "p0123456789")
    assert no_nvcc.levels("compiler") == ["warning"]
    no_nvcc.add_guards("flashinfer-python", "p0123456789", changes_kernels=True)
    assert no_nvcc.levels("compiler") == ["error"]
    no_nvcc.install("flashinfer-jit-cache", "0.5.0+cu130")
    assert no_nvcc.levels("flashinfer") == []


def test_a_split_jit_cache_needs_this_gpus_provider_package(no_nvcc):
    no_nvcc.set_rules(IGNORES)
    no_nvcc.install("flashinfer-jit-cache", "0.6.1+cu130")
    no_nvcc.install("flashinfer-jit-cache-sm90a", "0.6.1+cu130")
    assert no_nvcc.levels("compiler", "sm90") == ["warning"]
    assert no_nvcc.levels("compiler", "sm120") == ["error"]
    no_nvcc.install("flashinfer-jit-cache-sm90a", "0.6.1+cu129")
    assert no_nvcc.levels("compiler", "sm90") == ["error"]
    assert no_nvcc.levels("flashinfer") == ["warning"]


@pytest.mark.parametrize(
    ("engine", "prebuilt", "arch", "compiled"),
    [
        ("vllm", (), "sm90", "FlashInfer's sampling"),
        ("vllm", (), None, "FlashInfer's sampling"),
        ("vllm", ("sampling",), "sm120", None),
        ("vllm", ("sampling", *ATTENTION), "sm100", "the default attention of sm100"),
        ("sglang", ("sampling",), "sm90", "SGLang's own kernels"),
        ("sglang-prebuilt", ("sampling",), "sm90", None),
        ("sglang-prebuilt", ("sampling", ATTENTION[0]), "sm89", "FlashInfer's attention"),
        ("sglang-prebuilt", ("sampling", *ATTENTION), "sm120", None),
        ("sglang-prebuilt", ("sampling", *ATTENTION), "sm100", "the default attention of sm100"),
    ],
)
def test_no_nvcc_is_an_error_only_if_a_default_needs_it(no_nvcc, engine, prebuilt, arch, compiled):
    if engine != "vllm":
        no_nvcc.use_sglang()
    no_nvcc.install(engine, "9.0")
    no_nvcc.prebuild(*prebuilt)
    (finding,) = no_nvcc.findings("compiler", arch)
    assert "no nvcc" in finding.problem
    assert finding.level == ("error" if compiled else "warning")
    assert finding.problem.partition("must compile ")[2] == (compiled or "")


def test_a_vllm_that_samples_without_flashinfer_needs_no_nvcc(no_nvcc):
    write(no_nvcc.site / "vllm/envs.py", "    VLLM_USE_FLASHINFER_SAMPLER: bool | None = None\n")
    assert no_nvcc.levels("compiler") == ["warning"]
    for value, level in (("1", "error"), ("0", "warning")):
        no_nvcc.set("VLLM_USE_FLASHINFER_SAMPLER", value)
        assert no_nvcc.levels("compiler") == [level]


def test_each_way_for_nvcc_to_be_unusable(host):
    assert host.findings("compiler") == []
    home = host.root / "cuda"
    host.set("CUDA_HOME", str(home))
    assert f"CUDA_HOME is {home}, which has no bin/nvcc" in host.error("compiler")
    write(home / "bin/nvcc")
    assert "does not run: Permission denied" in host.error("compiler")
    program(home / "bin/nvcc", r"printf 'no \377 libc' >&2; exit 127")
    assert "does not run: no \ufffd libc" in host.error("compiler")
    toolkit(home, "12.6", (80, 90))
    assert "cannot compile for sm120" in host.error("compiler")
    assert "is of CUDA 12.6, and torch is built for CUDA 13.0" in host.error("compiler", "sm90")
    host.set("FLASHINFER_NVCC", str(host.bin / "nvcc"))
    assert host.findings("compiler") == []


@pytest.mark.parametrize(
    ("gpus", "arch"), [("12.x", "sm120"), ("120", "sm120"), ("12.1+", "sm121")]
)
def test_an_nvcc_that_flashinfer_rejects_stops_prebuilt_kernels_too(host, gpus, arch):
    write(host.site / "flashinfer/compilation_context.py", f'"SM {gpus} requires CUDA >= 12.9"')
    host.prebuild("sampling")
    toolkit(host.root / "host", "12.8")
    assert f"below 12.9 FlashInfer loads no kernel on {arch}" in host.error("compiler", arch)
    assert host.levels("compiler", "sm90") == ["warning"]


def test_pips_nvcc_counts_only_if_a_wheel_offers_it_and_its_parts_agree(no_nvcc):
    no_nvcc.install_pips_nvcc()
    assert "no nvcc" in no_nvcc.error("compiler")
    no_nvcc.add_guards("vllm")
    assert no_nvcc.findings("compiler") == []
    no_nvcc.set("CUDA_HOME", str(no_nvcc.root))
    assert "unset CUDA_HOME, so that pip's nvcc is used" in no_nvcc.error("compiler")
    no_nvcc.install("nvidia-nvvm", "13.4.1")
    for home in ("", no_nvcc.site / "nvidia/cu13"):
        no_nvcc.set("CUDA_HOME", str(home))
        assert "nvidia-nvvm 13.4.1" in no_nvcc.error("compiler")


def test_a_missing_cxx_compiler_or_ninja_is_reported(host):
    (host.bin / "c++").rename(host.bin / "clang++")
    assert "no C++ compiler" in host.error("compiler")
    host.set("CXX", "g++")
    assert "CXX is 'g++'" in host.error("compiler")
    host.set("CXX", "clang++ -O1")
    (host.bin / "ninja").unlink()
    assert "no ninja" in host.error("compiler")
    program(host.root / "scripts/ninja")
    assert host.levels("compiler") == ["warning"]
    host.add_guards("vllm")
    assert host.findings("compiler") == []


def test_triton_needs_a_c_compiler_and_headers_whatever_is_prebuilt(host):
    host.prebuild("sampling")
    program(host.bin / "gcc", "echo 'fatal error: stdlib.h' >&2; exit 1")
    assert "fails on Python.h: fatal error: stdlib.h" in host.error("compiler")
    (host.bin / "gcc").unlink()
    assert "neither gcc nor clang" in host.error("compiler")
    program(host.bin / "clang")
    assert host.findings("compiler") == []
    host.set("CC", "clang -O1")
    assert "CC is 'clang -O1'" in host.error("compiler")
    host.unset("CC")
    (host.root / "include").rename(host.root / "elsewhere")
    assert "needs Python.h" in host.error("compiler")
    host.set("CPATH", str(host.root / "elsewhere"))
    assert host.findings("compiler") == []
    host.unset("CPATH")
    host.remove("vllm")
    assert host.findings("compiler") == []


def test_torchs_cuda_must_match_the_binaries_or_else_the_lock(host):
    lock = {"nvidia-cuda-runtime": "13.0.96"}
    assert host.findings("torch", lock=lock) == []
    host.install_torch("12.9")
    assert "for CUDA 12.9, and the lock needs CUDA 13" in host.error("torch", lock=lock)
    write(host.site / "vllm/_C.so", library(".dynstr", b"\0libcudart.so.12\0"))
    assert host.findings("torch", lock=lock) == []
    host.install_torch("13.0")
    assert "the binaries of vllm need CUDA 12" in host.error("torch", lock=lock)


@pytest.mark.parametrize(
    ("targets", "arch", "levels"),
    [
        (b"sm_80 sm_90", "sm120", ["error"]),
        (b"sm_80 sm_90", "sm89", []),
        (b"sm_80 sm_90 compute_90", "sm120", []),
        (b"sm_90 sm_120", "sm121", []),
        (b"sm_90a sm_120a", "sm121", ["error"]),
    ],
)
def test_torch_must_have_code_for_the_gpu(host, targets, arch, levels):
    strings = b"\0sm_52\0" + targets + b"\0text\0"
    write(host.site / "torch/lib/libtorch_python.so", library(".rodata", strings))
    assert host.levels("torch", arch) == levels


@pytest.mark.parametrize("content", [b"", b"text", library(".rodata", b"\0sm_80\0")[:70]])
def test_an_unreadable_library_gives_no_finding(host, content):
    write(host.site / "torch/lib/libtorch_python.so", content)
    assert host.findings("torch") == []


@pytest.mark.parametrize("prefix", [None, "bytecode"])
def test_missing_bytecode_is_a_warning_that_compileall_ends(host, monkeypatch, prefix):
    monkeypatch.setattr("sys.pycache_prefix", prefix and str(host.root / prefix))
    host.set("PYTHONPYCACHEPREFIX", sys.pycache_prefix or "")
    write(host.site / "torch/__pycache__/version.cpython-27.pyc")
    (finding,) = host.findings("bytecode")
    assert finding.level == "warning"
    assert "torch" in finding.problem
    assert f"-m compileall -q -j0 {host.site}" in finding.fix
    assert compileall.compile_dir(host.site, quiet=1)
    assert host.findings("bytecode") == []


def test_the_command_checks_the_named_environment(project):
    venv.create(project.root / "venv", symlinks=True)
    environment = find_environment(str(project.root / "venv"))
    assert environment.scripts == project.root / "venv/bin"
    assert environment.include.match("include/python3.*")
    assert not environment.include.is_relative_to(project.root / "venv")
    (site,) = project.root.glob("venv/lib/*/site-packages")
    write(
        site / "flashinfer_python-0.1.dist-info/METADATA", "Name: flashinfer-python\nVersion: 0.1\n"
    )
    project.environment["CUDA_HOME"] = str(project.root)
    report = json.loads(project.run("doctor", "--python", "venv", "--json", expect=1).stdout)
    errors = [f["problem"] for f in report["findings"] if f["level"] == "error"]
    assert any("has no bin/nvcc" in problem for problem in errors)


def ptxas(path, *targets):
    program(path, f'echo "Allowed values for this option: {",".join(map(repr, targets))}."')


def test_tritons_ptxas_must_know_the_gpu(host):
    host.unset("TRITON_PTXAS_PATH", raising=False)
    host.unset("TRITON_PTXAS_BLACKWELL_PATH", raising=False)
    folder = host.site / "triton/backends/nvidia/bin"
    ptxas(folder / "ptxas", "sm_80", "sm_90a", "sm_120a")
    assert [host.levels("compiler", arch) for arch in ("sm80", "sm90", "sm120")] == [[]] * 3
    assert "does not know sm_121a" in (error := host.error("compiler", "sm121"))
    assert "set TRITON_PTXAS_PATH" in error
    ptxas(host.root / "newer", "sm_121a")
    host.set("TRITON_PTXAS_PATH", str(host.root / "newer"))
    assert host.levels("compiler", "sm121") == []
    ptxas(folder / "ptxas-blackwell", "sm_120a")
    assert "set TRITON_PTXAS_BLACKWELL_PATH" in host.error("compiler", "sm121")
    host.set("TRITON_PTXAS_BLACKWELL_PATH", "/nowhere")  # Triton falls back on its own.
    assert host.levels("compiler", "sm120") == []
    (folder / "ptxas-blackwell").chmod(0o644)
    assert "no ptxas that runs" in host.error("compiler", "sm120")
