"""Builds a wheel without Bazel, through the same steps and to the same bytes."""

from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import kept
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say, warn
from enginekiln.build.assembly import Changes, patch_wheel, prune_wheel
from enginekiln.build.audit import audit
from enginekiln.build.overlay import Overlay, make_overlay
from enginekiln.build.plan import Plan, make_plan
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import Archs, spelled
from enginekiln.lanes.platforms import PLATFORMS
from enginekiln.lanes.releases import derived_folder, open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import Patch
from enginekiln.wheels.wheel import Wheel


def build_wheel(spec: Spec, patches: list[Patch], archs: Archs, out: Path) -> Path:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder. Give -o the folder to write the wheel into.")
    warn_of_no_machine(spec, archs)
    with open_release(spec.release) as tree:
        overlay = overlay_of(spec, tree, patches, archs)
        return assemble_wheel(spec, pruned_wheel(spec, tree.wheel, archs), overlay, archs, out)


def warn_of_no_machine(spec: Spec, archs: Archs) -> None:
    is_pure = spec.release.wheel.file.endswith("-any.whl")
    for cpu, platform in PLATFORMS.items():
        arch = next(filter(platform.own_gpus.__contains__, archs), None)
        if arch and cpu != spec.target.cpu and not is_pure:
            warn(
                f"this is for {spec.target.cpu}, and every {arch} machine has an {cpu} CPU. "
                f"Build for those with --cpu {cpu}."
            )


def overlay_of(spec: Spec, tree: SourceTree, patches: list[Patch], archs: Archs) -> Overlay:
    plan = make_plan(tree, patches, spec.target.on(*archs))
    overlay = make_overlay(plan, spec.packages)
    if plan.stale:
        raise InputError(_bazel_instead(spec, plan))
    return overlay


def assemble_wheel(
    spec: Spec,
    pruned: Path,
    overlay: Overlay,
    archs: Archs,
    out: Path,
    compiled: Changes | None = None,
    suffix: str = "",
) -> Path:
    with Wheel(pruned) as parent, atomic.scratch_beside(out / "wheel") as scratch:
        built = patch_wheel(parent, overlay, compiled or {}, scratch, suffix)
        with Wheel(built) as wheel:
            audit(wheel, parent, spec.target.on(*archs))
        return built.replace(out / built.name)


def _bazel_instead(spec: Spec, plan: Plan) -> str:
    step = next(step for step in plan.steps if step.compiled)
    lane, wheel = spec.lane.name if spec.lane else "mine", spec.release.wheel
    cpu = f" --cpu {plan.target.cpu}" if plan.target.suffix else ""
    init = f"run `enginekiln init {lane} {wheel.name}=={wheel.version}{cpu}`. In that folder, "
    return (
        f"{step.patch.source} changes the sources of {step.compiled[0]}, and only Bazel compiles. "
        f"To build it, {'' if spec.lane else init}with the series in patches/{lane}, run:\n"
        f"  tools/bazel build //:{lane}_wheel_{plan.target.archs[0]}{plan.target.suffix}"
    )


def pruned_wheel(spec: Spec, upstream: Wheel, archs: Archs) -> Path:
    """The slow step is kept, so that the next patch edit does not pay for it."""
    needs = list(map(str, spec.lane.replaced)) if spec.lane and spec.is_whole_lane else []
    cached = derived_folder(*spec.release) / " ".join([spelled(archs), *needs])

    def prune(folder: Path) -> None:
        say(f"Preparing {upstream.path.name} for {spelled(archs)}")
        with Wheel(prune_wheel(upstream, archs, folder, needs)) as wheel:
            audit(wheel, upstream, spec.target.on(*archs))

    return next(kept(cached, prune).glob("*.whl"))
