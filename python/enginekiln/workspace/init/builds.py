"""Chooses the GPUs and CPUs that a new repository's workflow builds for."""

from typing import NamedTuple

from enginekiln.base.errors import UsageError
from enginekiln.base.reporting import note
from enginekiln.gpu.arch import (
    REQUIRED_CPU,
    USUAL,
    Arch,
    Archs,
    archs_of,
    backend_named_in,
    backend_of,
    parse_arch,
    require_vendor,
)
from enginekiln.lanes.specs import Spec

_USUAL_ARCH = "sm120"


class Build(NamedTuple):
    """One row of the workflow's matrix."""

    arch: Arch
    cpu: str


def choose_builds(spec: Spec, archs: Archs) -> list[Build]:
    """Pair each architecture with its CPU. With none given, take those of this machine's GPUs."""
    cpu = spec.target.cpu
    locked = {lock.cpu for lock in spec.lane.locks()} if spec.lane and spec.is_whole_lane else {cpu}

    def build_for(arch: Arch) -> Build:
        return Build(arch, REQUIRED_CPU.get(arch.name, cpu))

    known = backend_named_in(spec.release.wheel.version)
    known = spec.lane.target.backend if spec.lane else known
    backend = known or backend_of(archs)
    if not archs:
        archs = tuple(a for a in archs_of(backend.visible_gpus()) if build_for(a).cpu in locked)
    if not archs:
        name = next((name for name in REQUIRED_CPU if REQUIRED_CPU[name] == cpu), _USUAL_ARCH)
        name = name if backend.parse_arch(name) else USUAL[backend.vendor][-1].name
        note(f"CI will build for {name}. For other GPUs, give --arch or edit the workflow's matrix")
        archs = (parse_arch(name),)
    require_vendor(known, archs, str(spec.release))
    builds = list(map(build_for, archs))
    for arch, needed in builds:
        if needed not in locked:
            raise UsageError(
                f"every {arch} machine has an {needed} CPU, and this lane would be for {cpu}. "
                f"Give --cpu {needed}, or leave {arch} out."
            )
    return builds
