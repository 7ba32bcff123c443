"""An image that has the engine, plus one layer with the patches and a lane's own packages."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from packaging.requirements import Requirement

from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import say
from enginekiln.engines.source import SourceTree
from enginekiln.fetch.image_packages import Installed, chosen_package, packages_in
from enginekiln.fetch.origins.image import pin_in
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.gpu.arch import Archs, format_archs
from enginekiln.lanes.lane import Release
from enginekiln.lanes.releases import derived_folder, named_file, open_release
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.oci.filesystem import Filesystem
from enginekiln.patches.requirements import applies
from enginekiln.pipeline.build import warn_of_no_machine
from enginekiln.pipeline.bundling import require_whole_lane
from enginekiln.pipeline.imaging.whole import pinned_python
from enginekiln.pipeline.selection import Series
from enginekiln.steps.assembly import patch_wheel, prune_wheel
from enginekiln.steps.image.layer import LayerSet
from enginekiln.steps.image.layout import ImageContents
from enginekiln.steps.image.overlay_layer import OverlayLayer
from enginekiln.steps.image.settings import require_glibc
from enginekiln.steps.overlay import Overlay, make_overlay
from enginekiln.steps.plan import make_plan
from enginekiln.wheels.wheel import Wheel


def contents_for(
    all_series: list[Series], archs: Archs, image: Filesystem, engine: Installed, scratch: Path
) -> ImageContents:
    spec = all_series[0].spec
    if any(spec.compiling):
        raise UsageError("nothing is compiled for an image's engine. Name the release instead.")
    _require_fit(spec, image, engine)
    warn_of_no_machine(spec, archs)
    own = {package.name: package for package in packages_in(image) if package.site == engine.site}
    choices = spec.lane.packages if spec.lane else {}
    layer = OverlayLayer(image, engine.site)
    needs = [Requirement(name) for name, wish in choices.items() if wish]
    with ExitStack() as stack:
        ours = {}
        for part, patches, prefix in all_series:
            name = part.release.wheel.name
            # A companion is patched as the image has it, unless the lane brings another.
            installed = None if name in choices else own.get(name)
            if not (installed or name in choices):
                raise InputError(
                    f"the image {image.image.name} has no {name}. Remove the series {prefix}, or "
                    f"add the package with `enginekiln pin LANE LANE --with {name}`."
                )
            release = Release(pin_in(image, installed)) if installed and prefix else part.release
            tree = stack.enter_context(open_release(release))
            plan = make_plan(tree, patches, part.target.on(*archs))
            overlay = make_overlay(plan, part.packages)
            if plan.stale:
                raise InputError(
                    f"{next(s.patch.source for s in plan.steps if s.compiled)} changes native "
                    "sources, which are not compiled for an image's engine. Patch the release."
                )
            built = stack.enter_context(Wheel(_built(release, tree, overlay, archs, scratch)))
            needs += (
                Requirement(line) for lines in overlay.requirements.values() for line in lines
            )
            if installed:
                layer.patch(installed, tree.wheel, built)
            else:
                ours[name] = built
        added = {pin.name: pin for pin in _additions(spec, needs, own, image)}
        for name in sorted({*added, *ours, *(name for name, wish in choices.items() if not wish)}):
            if name in own:
                layer.remove(own[name])
            if name in ours:
                layer.add(ours[name], None)
            elif name in added:
                layer.add(stack.enter_context(Wheel(named_file(added[name]))), added[name])
        layer.write(
            pinned_python() if spec.target.python == DEFAULT_PYTHON else None, scratch / "layer"
        )
    name = spec.lane.name if spec.lane else engine.name
    parts, settings = [LayerSet.read(scratch / "layer")], image.image.config.get("config") or {}
    return ImageContents(
        name, spec.release, spec.target.on(*archs), parts, (), settings, image.image
    )


def engine_in(image: Filesystem, spec: Spec, choice: str) -> Installed:
    """Refuses an image whose engine is not the one that the patches are laid over."""
    engine = chosen_package(image, choice, ())
    if spec.release.source or pin_in(image, engine).sha256 != spec.release.wheel.sha256:
        name = image.image.name
        raise InputError(
            f"the image {name} has its own {engine.name} {engine.version}, which is not the "
            f"SPEC's {spec.release}. To patch that one, name oci:{name} as the SPEC, "
            "or pin the lane to it. Otherwise give --base an image with no engine."
        )
    return engine


def _require_fit(spec: Spec, image: Filesystem, engine: Installed) -> None:
    require_whole_lane(spec, "an image")
    named = re.search(r"/python(3\.\d+)/", engine.site)
    if (python := named[1] if named else image.python) not in (None, spec.target.python):
        fix = f"Pin the lane with --python {python}" if spec.lane else f"Give --python {python}"
        raise InputError(
            f"the image {image.image.name} has {engine.name} for Python {python}, and this build "
            f"is for {spec.target.python}. {fix}."
        )


def _built(release: Release, tree: SourceTree, overlay: Overlay, archs: Archs, out: Path) -> Path:
    def prepare(folder: Path) -> None:
        say(f"Preparing {release} for {format_archs(archs)}")
        prune_wheel(tree.wheel, archs, folder, keeps_code=True)

    prepared = cached(derived_folder(*release) / f"whole {format_archs(archs)}", prepare)
    with Wheel(next(prepared.glob("*.whl"))) as parent:
        return patch_wheel(parent, overlay, [], out)


def _additions(
    spec: Spec, needs: list[Requirement], own: dict[str, Installed], image: Filesystem
) -> Iterator[Pin]:
    """The lane's own packages, and what they or a patch require and the image does not have."""
    lane, seen = spec.lane, {spec.release.wheel.name}
    while needs:
        need = needs.pop()
        name = canonical_name(need.name)
        pin, there = lane.pin_of(name) if lane else None, own.get(name)
        if name in seen or not applies(need, spec.target.python, spec.target.cpu):
            continue
        if lane and name in lane.packages:
            is_met = not pin or bool(there and there.version == pin.version and not pin.origin)
        else:
            is_met = bool(there and need.specifier.contains(there.version, prereleases=True))
        if is_met:
            continue
        if not (lane and pin and need.specifier.contains(pin.version, prereleases=True)):
            source = "LANE" if lane else f"oci:{image.image.name}"
            raise InputError(
                f"{need} is required, and the image {image.image.name} does not have it. Lock it "
                f"with `enginekiln pin LANE {source}`, and build that lane."
            )
        seen.add(name)
        if minors := re.findall(r"manylinux_2_(\d+)", pin.file):
            require_glibc(image, f"2.{min(map(int, minors))}", pin.file)
        with Wheel(named_file(pin)) as wheel:
            for other in map(Requirement, wheel.header_values("METADATA", "Requires-Dist")):
                extras = ("", *lane.extras.get(name, ()))
                if any(applies(other, lane.python, lane.cpu, extra) for extra in extras):
                    other.marker = None
                    needs.append(other)
        yield pin
