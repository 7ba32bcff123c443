"""Builds a wheel without Bazel, through the same steps and to the same bytes."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.base.derived import cached, sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import required_lock
from enginekiln.base.reporting import say, warn
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import REQUIRED_CPU, Archs, format_archs
from enginekiln.lanes.releases import derived_folder, open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import Patch
from enginekiln.pipeline.locking import lock_of
from enginekiln.steps.assembly import patch_wheel, prune_wheel
from enginekiln.steps.audit import audit
from enginekiln.steps.cubins import compile_cubins
from enginekiln.steps.overlay import Overlay, make_overlay
from enginekiln.steps.plan import make_plan
from enginekiln.wheels.wheel import Wheel

CUBINS = ".cubins"


class Parts(NamedTuple):
    """What a wheel is assembled from."""

    pruned: Path
    overlay: Overlay
    built: list[Overlay]
    suffix: str  # Ends the version, where the same patches can give other bytes.


def build_wheel(spec: Spec, patches: list[Patch], archs: Archs, out: Path) -> Path:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder. Give -o the folder to write the wheel into.")
    warn_of_no_machine(spec, archs)
    with open_release(spec.release) as tree:
        return assemble_wheel(spec, parts_of(spec, tree, patches, archs), archs, out)


def warn_of_no_machine(spec: Spec, archs: Archs) -> None:
    is_pure = spec.release.wheel.file.endswith("-any.whl")
    for arch in archs:
        if (cpu := REQUIRED_CPU.get(arch.name)) and cpu != spec.target.cpu and not is_pure:
            warn(
                f"this is for {spec.target.cpu}, and every {arch} machine has an {cpu} CPU. "
                f"Build for those with --cpu {cpu}."
            )


def parts_of(spec: Spec, tree: SourceTree, patches: list[Patch], archs: Archs) -> Parts:
    everything = spec.compiling.extensions
    plan = make_plan(tree, patches, spec.target.on(*archs), survey=everything)
    overlay, pruned = make_overlay(plan, spec.packages), pruned_wheel(spec, tree.wheel, archs)
    if not plan.native:
        return Parts(pruned, overlay, [], "")
    from enginekiln.steps.native.local import compile_extensions  # noqa: PLC0415 - seldom needed

    built = compile_extensions(plan, everything, pruned, partial(lock_of, spec, patches))
    return Parts(pruned, overlay, built, ".compiled" if built and everything else "")


def assemble_wheel(spec: Spec, parts: Parts, archs: Archs, out: Path) -> Path:
    suffix = parts.suffix + CUBINS * spec.compiles_ptx
    with Wheel(parts.pruned) as parent, atomic.scratch_beside(out / "wheel") as scratch:
        built = patch_wheel(parent, parts.overlay, parts.built, scratch, suffix)
        with Wheel(built) as wheel:
            audit(wheel, parent, spec.target.on(*archs))
        return built.replace(out / built.name)


def pruned_wheel(spec: Spec, upstream: Wheel, archs: Archs) -> Path:
    """The slow step is kept, so that the next patch edit does not pay for it."""
    needs = list(map(str, spec.lane.replaced)) if spec.lane and spec.is_whole_lane else []
    tools = [sha256_of(required_lock("ptx"))[:16]] if spec.compiles_ptx else []
    folder = derived_folder(*spec.release) / " ".join([format_archs(archs), *needs, *tools])

    def prune(folder: Path) -> None:
        say(f"Preparing {upstream.path.name} for {format_archs(archs)}")
        cubins = compile_cubins(upstream, archs) if spec.compiles_ptx else None
        with Wheel(prune_wheel(upstream, archs, folder, needs, cubins=cubins)) as wheel:
            audit(wheel, upstream, spec.target.on(*archs))

    return next(cached(folder, prune).glob("*.whl"))
