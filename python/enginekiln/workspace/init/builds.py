"""Chooses the GPUs and CPUs that a new repository's workflow builds for."""

from typing import NamedTuple

from enginekiln.base.errors import UsageError
from enginekiln.base.reporting import note
from enginekiln.gpu.arch import (
    REQUIRED_CPU,
    TYPICAL,
    Arch,
    Archs,
    archs_of,
    require_vendor,
    serving_gpus,
)
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.vendors import backend_of_spec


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

    known = backend_of_spec(spec)
    if not archs:
        archs = tuple(a for a in archs_of(serving_gpus(known)) if build_for(a).cpu in locked)
    if not archs:
        backend = known or spec.target.backend
        sold_with = (backend.parse_arch(name) for name in REQUIRED_CPU if REQUIRED_CPU[name] == cpu)
        arch = next(filter(None, sold_with), TYPICAL[backend.vendor])
        note(f"CI will build for {arch}. For other GPUs, give --arch or edit the workflow's matrix")
        archs = (arch,)
    require_vendor(known, archs, str(spec.release))
    builds = list(map(build_for, archs))
    for arch, needed in builds:
        if needed not in locked:
            raise UsageError(
                f"every {arch} machine has an {needed} CPU, and this lane would be for {cpu}. "
                f"Give --cpu {needed}, or leave {arch} out."
            )
    return builds
