"""Small ROCm releases, written from the formats' descriptions, and a machine with AMD GPUs."""

import hashlib
import os
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import zstandard
from support import fatbins, nvml, toy
from support.runfiles import runfile

MAIN = "import sys; from enginekiln.cli import main; sys.exit(main())"
VERSION = "9.0+rocm721"
TORCH = "2.9.1+git8907517"  # As on vLLM's index, where its version does not name ROCm.
CUDA_TORCH = {"torch/version.py": "cuda = '13.0'\nhip = None\n"}
AITER = {
    "aiter/__init__.py": "ARCHS = ['gfx942']\n",
    "aiter/configs/tuned.csv": "M,N\n1,2\n",
    "aiter_meta/csrc/kernels/norm.cu": "// a kernel\n",
    "aiter_meta/csrc/cpp_itfs/pa.cpp.jinja": "// a template\n",
}
TRITON = {"triton/__init__.py": "", "triton/backends/amd/compiler.py": "WARPS = 4\n"}
# The values of `gfx_target_version` in the kernel's kfd_device.c.
KFD_VERSIONS = {"gfx90a": 90010, "gfx1036": 100306, "gfx1151": 110501, "gfx1201": 120001}


def bundle(*targets, code=b"code"):
    names = [b"host-x86_64-unknown-linux-gnu-"]
    names += [f"hipv4-amdgcn-amd-amdhsa--{target}".encode() for target in targets]
    start = 32 + sum(24 + len(name) for name in names)
    table = b"".join(
        struct.pack("<3Q", start + len(code) * max(n - 1, 0), len(code) * bool(n), len(name)) + name
        for n, name in enumerate(names)
    )
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + table + code * len(targets)


def compressed(plain, version=3, method="zstd"):
    packed = {"zlib": zlib, "zstd": zstandard}[method].compress(plain)
    sizes = {
        1: struct.pack("<I", len(plain)),
        2: struct.pack("<2I", 24 + len(packed), len(plain)),
        3: struct.pack("<2Q", 32 + len(packed), len(plain)),
    }
    start = b"CCOB" + struct.pack("<2H", version, method == "zstd")
    return start + sizes[version] + hashlib.md5(plain).digest()[:8] + packed


def library(*bundles, padding=b"\0" * 7):
    return fatbins.with_section(".hip_fatbin", padding.join(bundles))


LIBRARY = library(*(pack(bundle("gfx1151", "gfx1201")) for pack in (bytes, compressed)))
VLLM = toy.PACKAGE | {"vllm/_C.abi3.so": LIBRARY, "vllm/tuned.json": '{"M": 1}\n'}


def torch_files(*targets):
    return {
        "torch/version.py": "cuda: Optional[str] = None\nhip: Optional[str] = '7.2.1'\n",
        "torch/lib/libtorch_hip.so": library(bundle(*targets or ("gfx1151", "gfx1201"))),
    }


def publish(folder, requires=(f"torch=={TORCH}", "triton==3.5.0", "amd-aiter"), files=VLLM):
    """vLLM and what it requires. Returns the wheels, with the engine's first."""
    return [
        toy.write_wheel(folder, files, "vllm", VERSION, requires),
        toy.write_wheel(folder, torch_files(), "torch", TORCH),
        toy.write_wheel(folder, TRITON, "triton", "3.5.0"),
        toy.write_wheel(folder, AITER, "amd_aiter", "0.1"),
    ]


def on_machine(root, amd, code, nvidia=(), closed=()):
    """The command that runs Python code where the kernel's files show these GPUs, after a CPU."""
    fake = Path(tempfile.mkdtemp(dir=root))
    bwrap = runfile("BWRAP") if "BWRAP" in os.environ else "bwrap"
    words = [bwrap, "--die-with-parent", "--dev-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/sys"]
    words += ["--bind", fake, "/sys/class/kfd/kfd/topology/nodes", "--bind", fake, "/dev/kfd"]
    for node, arch in enumerate([None, *amd]):
        facts = {
            "cpu_cores_count": 0 if arch else 16,
            "simd_count": 128 if arch else 0,
            "gfx_target_version": KFD_VERSIONS.get(arch, 0),
            "device_id": 0x7550 if arch else 0,
            "drm_render_minor": 127 + node if arch else 0,
            "unique_id": 0xAB00000000000000 + (node << 48),
        }
        (fake / str(node)).mkdir()
        (fake / f"{node}/properties").write_text("".join(f"{k} {v}\n" for k, v in facts.items()))
        if arch and arch not in closed:
            words += ["--bind", fake, f"/dev/dri/renderD{127 + node}"]
    return [*map(str, words), sys.executable, "-c", nvml.program(list(nvidia), code)]


def run(project, amd, *words, expect=0, **machine):
    """Runs a command of ours on such a machine, and gives all that it says."""
    done = subprocess.run(
        [*on_machine(project.root, amd, MAIN, **machine), *map(str, words)],
        cwd=project.root,
        env={k: v for k, v in project.environment.items() if "_VISIBLE_DEVICES" not in k},
        capture_output=True,
        text=True,
        check=False,
    )
    said = done.stdout + done.stderr
    assert (done.returncode, "Traceback" in said) == (expect, False), said
    return said
