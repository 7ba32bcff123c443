"""Packs the YuE2 kernels and their runtime as a wheel, and audits its libraries."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from enginekiln import elf, fatbin
from enginekiln.arch import Arch
from enginekiln.errors import InputError
from enginekiln.wheel import Recorded, Row, Wheel, WheelName, write_wheel

# What manylinux_2_28 allows, and libtorch, which importing torch has loaded.
_NEWEST_SYMBOLS = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
_LIBRARIES = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"}
_LIBRARIES |= {"libstdc++.so.6", "libgcc_s.so.1", "ld-linux-x86-64.so.2", "libtorch.so"}

_METADATA = """\
Metadata-Version: 2.1
Name: yue2_kernels
Version: {version}
Summary: CUDA decode kernels for the 4-bit YuE2 music model
Requires-Python: >=3.10
Requires-Dist: torch>=2.10
Provides-Extra: quantize
Requires-Dist: orbitquant==0.15.0; extra == "quantize"
"""
_WHEEL = "Wheel-Version: 1.0\nGenerator: enginekiln\nRoot-Is-Purelib: false\nTag: {tag}\n"
# Older releases of Hugging Face's `kernels` import a subfolder with the package's name.
_OLD_LAYOUT = """\
from pathlib import Path

__path__.append(str(Path(__file__).parent.parent))

from .entries import *
"""


def pack_kernel_wheel(files: Mapping[str, Path], path: Path) -> None:
    name = WheelName.parse(path.name)
    contents = {member: source.read_bytes() for member, source in files.items()}
    for folder in {member.rpartition("/")[0] for member in files if fatbin.is_library(member)}:
        metadata = {
            "name": "yue2-qkv-fused",
            "id": f"_yue2_qkv_fused_{folder.rpartition('/')[2]}",
            "version": 1,
            "license": "NOASSERTION",
            "python-depends": [],
            "backend": {"type": "cuda"},
        }
        contents[f"{folder}/metadata.json"] = json.dumps(metadata, indent=2).encode()
        contents[f"{folder}/yue2_qkv_fused/__init__.py"] = _OLD_LAYOUT.encode()
    contents[f"{name.dist_info}/METADATA"] = _METADATA.format(version=name.version).encode()
    contents[f"{name.dist_info}/WHEEL"] = _WHEEL.format(tag=name.tags[0]).encode()
    order = sorted(contents, key=lambda member: (member.startswith(name.dist_info), member))
    write_wheel(path, (Recorded.compress(member, contents[member]) for member in order))


def audit_kernel_wheel(wheel: Wheel, arch: Arch) -> None:
    findings = []
    for name in wheel.names:
        data = wheel.read(name)
        if not name.endswith("/RECORD") and wheel.record.get(name) != Row.of(data):
            findings.append(f"{name} does not match RECORD")
        if fatbin.is_library(name):
            findings += [f"{name} {finding}" for finding in _library_findings(data, name, arch)]
    if findings:
        raise InputError(f"{wheel.path.name} fails its audit:\n  " + "\n  ".join(findings))


def _library_findings(data: bytearray, name: str, arch: Arch) -> Iterator[str]:
    targets = {str(image) for found in fatbin.containers(data, name) for image in found.images}
    if targets != {str(arch).replace("sm", "sm_")}:
        yield f"must hold native code for {arch} alone, not {sorted(targets)}"
    needs = elf.dynamic_needs(data)
    for library in sorted(set(needs.libraries) - _LIBRARIES):
        yield f"needs {library}, which manylinux_2_28 lacks"
    for search_path in needs.search_paths:
        yield f"has the search path {search_path}"
    for version in needs.symbol_versions:
        match = re.fullmatch(r"([A-Z]+)_([\d.]+)", version)
        if not match or tuple(map(int, match[2].split("."))) > _NEWEST_SYMBOLS.get(match[1], ()):
            yield f"needs {version}, which manylinux_2_28 lacks"
