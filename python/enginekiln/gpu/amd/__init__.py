"""AMD's backend: gfx targets, offload bundles, and the kernel driver's files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from enginekiln.gpu.amd import bundles, devices
from enginekiln.gpu.backend import Arch, Archs, Backend, Toolkit

# The graphics that are built into a CPU, which LLVM's guide to its AMDGPU backend lists as APUs.
_INTEGRATED = re.compile(r"gfx(90[29c]|103[356]|1103|115\d)")


class Amd(Backend):
    """Implements `Backend` for ROCm. Its libraries are read, and never pruned or compiled."""

    vendor, platform = "amd", "ROCm"
    changes_libraries = False
    needs_system_runtime = True
    package_prefixes = ("rocm-", "amd-aiter", "pytorch-triton-rocm", "triton-rocm")
    local_version = r"\brocm"
    torch_build = r"(?m)^hip\b.*= *['\"]"
    torch_library = "libtorch_hip.so"
    own_builds = (
        *("torch", "torchvision", "torchaudio", "triton", "triton-kernels", "flash-attn"),
        *("sglang-kernel", "sgl-kernel", "amd-aiter", "aiter", "amdsmi", "rocm"),
    )
    driver_mount = "/opt/rocm"
    driver_folders = ()

    def parse_arch(self, text: str) -> Arch | None:
        return bundles.arch_named(text)

    def containers(self, library: bytes | bytearray, source: str) -> list[bundles.Bundle]:
        return bundles.bundles(library, source)

    def left_to_driver(
        self, library: bytes | bytearray, archs: Archs, source: str
    ) -> Iterator[tuple[Arch, bytes]]:
        return iter(())

    def prune(
        self, library: bytearray, archs: Archs, source: str, compiled: Mapping[str, bytes]
    ) -> bool:
        return False

    def compiled_name(self, code: bytes, arch: Arch) -> str:
        raise AssertionError("`left_to_driver` yields no code to compile")

    def visible_gpus(self) -> list[devices.Gpu]:
        return devices.candidate_gpus()

    def serving_gpus(self) -> list[devices.Gpu]:
        gpus = self.visible_gpus()
        return [gpu for gpu in gpus if not _INTEGRATED.fullmatch(gpu.arch)] or gpus

    def import_check(self, distribution: str, archs: Archs) -> bytes:
        call = f"require({distribution!r}, {[*map(str, archs)]})"
        return Path(devices.__file__).read_bytes() + f"\n\n{call}\n".encode()

    def device_variables(self, device: str) -> dict[str, str]:
        return {"HIP_VISIBLE_DEVICES": device}

    # ROCm is the system's, or comes with torch, which pins its own packages.

    def runtime_version(self, versions: Mapping[str, str]) -> str:
        return ""

    def needed_major(self, base: str, linked: Iterable[str]) -> str:
        return ""

    def package_suffix(self, version: str) -> str:
        return ""

    def toolkit(self, versions: Mapping[str, str], base: str, linked: Iterable[str]) -> Toolkit:
        return Toolkit()

    def has_torch_libraries(self, versions: Mapping[str, str]) -> bool:
        return self.is_named_in(versions["torch"])

    def torch_advice(self, versions: Mapping[str, str], base: str, build: str) -> str:
        if re.search(self.torch_build, build):
            return ""
        return (
            "is not built for ROCm, so the engine would see no GPU. Give `enginekiln pin` the "
            "index of the engine's ROCm wheels with --index, which has the torch for them."
        )

    def runtime_libraries(self, version: str) -> set[str]:
        return set()

    def container_variables(self, version: str, given: Mapping[str, str]) -> dict[str, str]:
        return dict(given)  # A container gets the GPUs as device files.
