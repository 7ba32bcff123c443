"""Builds a wheel without Bazel, through the same steps and to the same bytes."""

import sys
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive
from enginekiln.build.assembly import Changes, patch_wheel, prune_wheel
from enginekiln.build.audit import audit
from enginekiln.build.overlay import Overlay, make_overlay
from enginekiln.engines.engine import is_cmake_source
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import Arch
from enginekiln.lanes.releases import Spec, derived_folder, open_release
from enginekiln.patches.series import Patch
from enginekiln.wheels.wheel import Wheel


def build_wheel(spec: Spec, patches: list[Patch], arch: Arch, out: Path) -> Path:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder. Give -o the folder to write the wheel into.")
    with open_release(spec.release) as tree:
        return assemble_wheel(spec, tree, overlay_of(spec, tree, patches, arch), arch, out)


def overlay_of(spec: Spec, tree: SourceTree, patches: list[Patch], arch: Arch) -> Overlay:
    overlay = make_overlay(tree, patches)
    if overlay.needs_compiler:
        raise InputError(_bazel_instead(spec, patches, arch))
    return overlay


def assemble_wheel(
    spec: Spec,
    tree: SourceTree,
    overlay: Overlay,
    arch: Arch,
    out: Path,
    compiled: Changes | None = None,
    suffix: str = "",
) -> Path:
    is_engine = spec.lane and spec.lane.release == spec.release
    needs = list(map(str, spec.lane.replaced)) if spec.lane and is_engine else []
    cached = derived_folder(spec.release.wheel) / " ".join([str(arch), *needs])
    pruned = _pruned(tree.wheel, arch, needs, cached)
    with Wheel(pruned) as parent, atomic.scratch_beside(out / "wheel") as scratch:
        built = patch_wheel(parent, overlay, compiled or {}, scratch, suffix)
        with Wheel(built) as wheel:
            audit(wheel, parent, arch)
        return built.replace(out / built.name)


def _bazel_instead(spec: Spec, patches: list[Patch], arch: Arch) -> str:
    patch, path = next((p.source, f) for p in patches for f in p.diff.paths if is_cmake_source(f))
    lane, wheel = spec.lane.name if spec.lane else "my_vllm", spec.release.wheel
    pin = f"run `enginekiln pin {lane} {wheel.name}=={wheel.version}`, declare that lane, and "
    return (
        f"{patch} changes {path}, which is compiled into a binary, and only Bazel compiles. "
        f"In a workspace, {'' if spec.lane else pin}with the series in patches/{lane}, run:\n"
        f"  tools/bazel build //:{lane}_wheel_{arch}"
    )


def _pruned(upstream: Wheel, arch: Arch, needs: list[str], cached: Path) -> Path:
    """The slow step is kept, so that the next patch edit does not pay for it."""
    with exclusive(cached):
        if not cached.is_dir():
            print(f"Pruning {upstream.path.name} for {arch}", file=sys.stderr)
            with (
                atomic.replacing(cached) as scratch,
                Wheel(prune_wheel(upstream, arch, scratch, needs)) as wheel,
            ):
                audit(wheel, upstream, arch)
    return next(cached.glob("*.whl"))
