"""Packs the YuE2 kernels and their runtime as a wheel, and audits its libraries."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.gpu.elf import is_library
from enginekiln.gpu.nvidia import fatbin
from enginekiln.lanes.target import Target
from enginekiln.steps.audit import foreign_needs
from enginekiln.wheels.wheel import Row, Wheel, WheelName, write_new_wheel

_METADATA = """\
Metadata-Version: 2.1
Name: yue2_kernels
Version: {version}
Summary: CUDA kernels that speed up the YuE2 music model
Requires-Python: >=3.10
Requires-Dist: torch>=2.10
Provides-Extra: quantize
Requires-Dist: orbitquant==0.15.0; extra == "quantize"
"""
# Older releases of Hugging Face's `kernels` import a subfolder with the package's name.
_OLD_LAYOUT = """\
from pathlib import Path

__path__.append(str(Path(__file__).parent.parent))

from .entries import *
"""


def pack_kernel_wheel(*, members: Sequence[str], name: str, out: Path) -> None:
    """Write the wheel `name` into the folder `out`. Each member is given as `NAME=PATH`.

    The version gains a hash of the contents, because pip keeps a wheel whose version it has.
    """
    files = {key: Path(path) for key, _, path in (item.partition("=") for item in members)}
    contents = {member: source.read_bytes() for member, source in files.items()}
    for folder in {member.rpartition("/")[0] for member in files if is_library(member)}:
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
    digest = hashlib.sha256(repr((_METADATA, sorted(contents.items()))).encode()).hexdigest()
    given = WheelName.parse(name)
    named = given._replace(version=f"{given.version}.h{digest[:10]}")
    write_new_wheel(out / str(named), contents, _METADATA.format(version=named.version))


def audit_kernel_wheel(*, folder: Path, target: Target, out: Path) -> None:
    """Check the wheel's RECORD and its libraries, and create the file `out` if all is well."""
    (wheel,) = folder.glob("*.whl")
    with Wheel(wheel) as opened:
        _audit(opened, target)
    out.touch()


def _audit(wheel: Wheel, target: Target) -> None:
    findings = []
    for name in wheel.names:
        data = wheel.read(name)
        if not name.endswith("/RECORD") and wheel.record.get(name) != Row.of(data):
            findings.append(f"{name} does not match RECORD")
        if is_library(name):
            findings += [f"{name} {finding}" for finding in _library_findings(data, name, target)]
    if findings:
        raise InputError(f"{wheel.path.name} fails its audit:\n  " + "\n  ".join(findings))


def _library_findings(data: bytearray, name: str, target: Target) -> Iterator[str]:
    arch = target.arch
    held = {str(image) for found in fatbin.containers(data, name) for image in found.images}
    # Code for sm_90a runs on sm90 alone, as the wheel does.
    if {code.removesuffix("a") for code in held} != {str(arch).replace("sm", "sm_")}:
        yield f"must hold native code for {arch} alone, not {sorted(held)}"
    yield from foreign_needs(data, target, set())
