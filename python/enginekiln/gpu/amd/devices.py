"""Lists the AMD GPUs that a process can use, and stops an import on the wrong one.

It reads the kernel driver's own files, so it needs no ROCm and the process can still fork. Every
built wheel carries a copy of this file, so it imports nothing from enginekiln.
"""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

SKIP_VARIABLE = "ENGINEKILN_SKIP_GPU_CHECK"
NODES = Path("/sys/class/kfd/kfd/topology/nodes")
DEVICES = Path("/dev")


class Gpu(NamedTuple):
    """A GPU of this machine."""

    name: str
    uuid: str
    arch: str
    number: int = 0  # Its place in the driver's order.
    closed: str = ""  # A device file that it needs, and that this process cannot open.


def _arch_of(node: str, version: int) -> str:
    """Name the architecture that ROCm takes a GPU for. The driver writes gfx90a as 90010."""
    variable = "HSA_OVERRIDE_GFX_VERSION"
    override = os.environ.get(f"{variable}_{node}") or os.environ.get(variable, "")
    major, minor, stepping = version // 10000, version // 100 % 100, version % 100
    if given := re.fullmatch(r"(\d+)\.(\d)\.(\d|1[0-5])", override.strip()):
        major, minor, stepping = map(int, given.groups())
    return f"gfx{major}{minor:x}{stepping:x}"


def installed_gpus() -> list[Gpu]:
    """List all GPUs that the driver shows this process, in its order."""
    gpus: list[Gpu] = []
    for file in sorted(NODES.glob("[0-9]*/properties"), key=lambda file: int(file.parent.name)):
        try:
            facts = {key: int(value) for key, value in re.findall(r"(\w+) (\d+)", file.read_text())}
        except OSError:  # A container may not read the nodes of the GPUs that it was not given.
            continue
        if version := facts.get("gfx_target_version"):  # A CPU's is 0.
            needed = (DEVICES / "kfd", DEVICES / f"dri/renderD{facts.get('drm_render_minor')}")
            closed = next((str(p) for p in needed if not os.access(p, os.R_OK | os.W_OK)), "")
            name = f"AMD GPU {facts.get('device_id', 0):04x}"
            uuid = f"GPU-{facts.get('unique_id', 0):016x}"
            gpus.append(Gpu(name, uuid, _arch_of(file.parent.name, version), len(gpus), closed))
    return gpus


def _selected(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    """Apply a list of numbers and UUIDs, which ends at the first item that names no GPU."""
    if setting is None:
        return gpus
    chosen = []
    for item in map(str.strip, setting.split(",")):
        found = gpus[int(item) : int(item) + 1] if item.isdecimal() else []
        if item.upper().startswith("GPU-"):
            found = [gpu for gpu in gpus if gpu.uuid.upper().startswith(item.upper())]
        if not found:
            break
        chosen += found
    return chosen


def candidate_gpus() -> list[Gpu]:
    """List the GPUs that this process can open, and that ROCm's variables select."""
    usable = [gpu for gpu in installed_gpus() if not gpu.closed]
    # HIP counts among the GPUs that the runtime below it has left.
    for_hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    return _selected(_selected(usable, os.environ.get("ROCR_VISIBLE_DEVICES")), for_hip)


def require(distribution: str, archs: Collection[str]) -> None:
    """Stop an import that could end in "invalid device function" much later."""
    if os.environ.get(SKIP_VARIABLE, "") not in ("", "0"):
        return
    gpus = candidate_gpus()
    if not (others := [gpu.arch for gpu in gpus if gpu.arch not in archs]):
        return
    message = (
        f"This {distribution} wheel was built and audited for {' and '.join(archs)} only, and this "
        f"machine has a {' and a '.join(dict.fromkeys(others))}. Build it for that GPU, or choose "
        f"another with HIP_VISIBLE_DEVICES. Set {SKIP_VARIABLE}=1 to go on regardless."
    )
    if len(others) == len(gpus):
        raise ImportError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)
