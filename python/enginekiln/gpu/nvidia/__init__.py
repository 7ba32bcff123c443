"""NVIDIA's backend: compute capabilities, fat binaries, PTX and NVML."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from enginekiln.gpu.backend import Arch, Archs, Backend, Toolkit
from enginekiln.gpu.nvidia import devices, fatbin, packages, ptx


class Nvidia(Backend):
    """Implements `Backend` for CUDA GPUs."""

    vendor, platform = "nvidia", "CUDA"
    changes_libraries = True
    needs_system_runtime = False
    package_prefixes = ("nvidia-", "cuda-")
    local_version = r"\bcu\d{3}\b"
    torch_build = r"(?m)^cuda\b.*= *['\"]"
    torch_library = "libtorch_cuda.so"
    driver_mount = "/usr/local/nvidia"
    driver_folders = ("/run/nvidia", "/run/nvidia-persistenced", "/run/opengl-driver")

    def parse_arch(self, text: str) -> Arch | None:
        # None below sm50 runs CUDA 12, so `12` is a mistake for 12.0.
        match = re.fullmatch(r"(?:sm_?)?([5-9]|[1-9][0-9])\.?([0-9])", text)
        return fatbin.arch_from_number(int(match[1] + match[2])) if match else None

    def containers(self, library: bytes | bytearray, source: str) -> list[fatbin.Container]:
        return fatbin.containers(library, source)

    def left_to_driver(
        self, library: bytes | bytearray, archs: Archs, source: str
    ) -> Iterator[tuple[Arch, bytes]]:
        return ptx.needed(library, archs, source)

    def prune(
        self, library: bytearray, archs: Archs, source: str, compiled: Mapping[str, bytes]
    ) -> bool:
        replaced = bool(compiled) and ptx.replace_with_cubins(library, archs, compiled, source)
        return fatbin.prune(library, archs, source) or replaced

    def compiled_name(self, code: bytes, arch: Arch) -> str:
        return ptx.cubin_name(code, arch)

    def visible_gpus(self) -> list[devices.Gpu]:
        return devices.candidate_gpus()

    def import_check(self, distribution: str, archs: Archs) -> bytes:
        call = f"require({distribution!r}, {[*map(str, archs)]})"
        return Path(devices.__file__).read_bytes() + f"\n\n{call}\n".encode()

    def device_variables(self, device: str) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": device, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def runtime_version(self, versions: Mapping[str, str]) -> str:
        return packages.runtime_version(versions)

    def needed_major(self, base: str, linked: Iterable[str]) -> str:
        return packages.needed_major(base, linked)

    def package_suffix(self, version: str) -> str:
        return packages.name_suffix(version)

    def toolkit(self, versions: Mapping[str, str], base: str, linked: Iterable[str]) -> Toolkit:
        return packages.toolkit(versions, base, linked)

    def has_torch_libraries(self, versions: Mapping[str, str]) -> bool:
        return packages.has_torch_libraries(versions)

    def torch_advice(self, versions: Mapping[str, str], base: str, build: str) -> str:
        return packages.torch_advice(versions, base, build)

    def runtime_libraries(self, version: str) -> set[str]:
        names, major = ("cudart", "cublas", "cublasLt", "nvrtc"), version.partition(".")[0]
        return {"libcuda.so.1", *(f"lib{name}.so.{major}" for name in names)}

    def container_variables(self, version: str, given: Mapping[str, str]) -> dict[str, str]:
        usual = {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility", "NVIDIA_VISIBLE_DEVICES": "all"}
        major, name = version.partition(".")[0], "NVIDIA_REQUIRE_CUDA"
        # A base for this CUDA also lists the older drivers that its compatibility libraries allow.
        is_kept = not version or given.get(name, "").startswith(f"cuda>={major}.")
        return {**usual, **given, **({} if is_kept else {name: f"cuda>={major}.0"})}
