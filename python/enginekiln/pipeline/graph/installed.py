"""The steps that patch an engine where a base image has it installed, in one more layer."""

import re
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.version import Version

from enginekiln.base.errors import InputError, UsageError
from enginekiln.engines import ENGINES
from enginekiln.engines.guard import init_path
from enginekiln.fetch.image_packages import (
    Installed,
    choice_of,
    chosen_package,
    install_record,
    installs_in_use,
    packages_at,
)
from enginekiln.fetch.origins.image import pin_in
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.gpu.arch import BACKENDS, Archs, backend_named_in, backend_of, require_vendor
from enginekiln.lanes.lane import Release
from enginekiln.lanes.native_sources import changed_paths, require_no_native_patch
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.oci.filesystem import Filesystem
from enginekiln.patches.requirements import applies
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.graph.runtime import require_whole_lane
from enginekiln.pipeline.locking import lock_of
from enginekiln.pipeline.runner import Runner
from enginekiln.pipeline.selection import Series
from enginekiln.pipeline.step import File, Output, Step, Tool
from enginekiln.steps.image.settings import require_glibc
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels.archive import Archive
from enginekiln.wheels.wheel import Wheel


def patch_layer(
    all_series: list[Series], runner: Runner, image: Filesystem, choice: str, archs: Archs
) -> Output:
    """Return the layer with the patches and the lane's overrides. `choice` names the engine."""
    spec, engine = all_series[0].spec, chosen_package(image, choice, ())
    _require_patchable(spec, image, engine)
    own = packages_at(image, engine.site) | {engine.name: engine}
    _require_gpu_code(all_series, runner, image, own, archs)
    overrides = spec.lane.packages if spec.lane else {}
    needs = [Requirement(name) for name, wanted in overrides.items() if wanted]
    built, originals = list[Output](), list[File]()
    for series in all_series:
        # A companion is patched as the image has it, unless the lane brings another.
        installed = None if series.package in overrides else own.get(series.package)
        if not (installed or series.package in overrides):
            raise InputError(
                f"the image {image.image.name} has no {series.package}. Remove the series "
                f"{series.prefix}, or add the package with "
                f"`enginekiln pin LANE LANE --with {series.package}`."
            )
        patched_spec = series.spec
        if installed and series.prefix:
            if backend_of(archs).changes_libraries:  # Otherwise the plan refuses such a patch.
                require_no_native_patch(series.spec.release, changed_paths(series.patches))
            patched_spec = patched_spec._replace(release=Release(pin_in(image, installed)))
        package = Package(series._replace(spec=patched_spec), runner, keep_code=True)
        if package.jobs(archs):
            _require_same_torch(package, own.get("torch"), image)
        needs += _patched_requirements(package, archs)
        built.append(package.wheel(archs).output)
        originals += [package.upstream] if installed else []
    added = list(_additions(spec, needs, own, image, runner))
    patched = {series.package for series in all_series}
    gone = {name for name, wanted in overrides.items() if not wanted or name in patched}
    return Step(
        step_name("lane", archs, "patch_layer"),
        "image.packing.patch_installed",
        {
            "base": image.image.name,
            "base_sha256": image.image.sha256,
            "engine": choice_of(image, engine),
            "built": built,
            "originals": originals,
            "added": added,
            "removed": sorted({*gone, *(pin.name for pin in added)}),
            "lane": spec.lane,
            "target": spec.target.on(*archs),
            # Bytecode only serves the version of Python that wrote it.
            "python": Tool("python") if spec.target.python == DEFAULT_PYTHON else None,
        },
        f"Packing the changes to {image.image.name}",
        placement="in place",
    ).output


def _require_patchable(spec: Spec, image: Filesystem, engine: Installed) -> None:
    """Refuse an image whose engine or Python is not the one that the SPEC names."""
    name = image.image.name
    if engine not in (used := installs_in_use(image, engine.name)):
        raise InputError(
            f"the image {name} does not import the {engine.name} in /{engine.site}. "
            f"Patch the one that it runs: oci:{name}#{choice_of(image, used[0])}"
        )
    if spec.release.source or pin_in(image, engine).sha256 != spec.release.wheel.sha256:
        raise InputError(
            f"the image {name} has its own {engine.name} {engine.version}, which is not the "
            f"SPEC's {spec.release}. To patch that one, name oci:{name} as the SPEC, "
            "or pin the lane to it. Otherwise give --base an image with no engine."
        )
    if any(spec.compiling):
        raise UsageError("only patches are compiled for an image's engine. Name the release.")
    require_whole_lane(spec)
    named = re.search(r"/python(3\.\d+)/", engine.site)
    if (python := named[1] if named else image.python) not in (None, spec.target.python):
        fix = f"Pin the lane with --python {python}" if spec.lane else f"Give --python {python}"
        raise InputError(
            f"the image {name} has {engine.name} for Python {python}, and this build "
            f"is for {spec.target.python}. {fix}."
        )


def _require_gpu_code(
    all_series: list[Series],
    runner: Runner,
    image: Filesystem,
    own: dict[str, Installed],
    archs: Archs,
) -> None:
    """Refuse an image whose torch, or whose package of kernels, is not for the GPUs."""
    if torch := own.get("torch"):
        held = image.names_in(f"{torch.site}/torch/lib")
        by_library = (each for each in BACKENDS.values() if each.torch_library in held)
        backend = backend_named_in(torch.version) or next(by_library, None)
        require_vendor(backend, archs, f"the torch of {image.image.name}")
    if backend_of(archs).changes_libraries:
        return
    # SGLang's GPU code is in such a package, and each of its ROCm images has it for few GPUs.
    spec, inits = all_series[0].spec, {init_path(e) for e in ENGINES.values() if not e.serves}
    changed = {*(series.package for series in all_series), *spec.packages}
    for installed in (each for each in own.values() if each.name not in changed):
        if any(path in inits for path, *_ in install_record(image, installed).rows):
            stock = Series(Spec(Release(pin_in(image, installed)), spec.target), [])
            runner.path(Package(stock, runner, keep_code=True).prune(archs).output)


def _require_same_torch(package: Package, torch: Installed | None, image: Filesystem) -> None:
    """Refuse to compile with the headers of another torch than the image's."""
    locked = lock_of(package.spec, package.patches).pin_of("torch")
    if torch and locked and Version(torch.version).public != Version(locked.version).public:
        raise InputError(
            f"the image {image.image.name} has torch {torch.version}, and the patches would be "
            f"compiled for {locked.version}. Pin a lane to the image, with --with "
            f"torch=={torch.version} and an --index that has it."
        )


def _patched_requirements(package: Package, archs: Archs) -> list[Requirement]:
    """Apply a package's patches, and return the requirements that they add or change."""
    with Archive(package.runner.path(package.apply(archs).output)) as archive:
        changed = Overlay.read(archive).requirements or {}
    return [Requirement(line) for lines in changed.values() for line in lines]


def _additions(
    spec: Spec,
    needs: list[Requirement],
    own: dict[str, Installed],
    image: Filesystem,
    runner: Runner,
) -> Iterator[Pin]:
    """Yield the lane's wheels for the requirements that the image does not meet, and for theirs."""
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
        with Wheel(runner.path(pin)) as wheel:
            for other in map(Requirement, wheel.header_values("METADATA", "Requires-Dist")):
                extras = ("", *lane.extras.get(name, ()))
                if any(applies(other, lane.python, lane.cpu, extra) for extra in extras):
                    other.marker = None
                    needs.append(other)
        yield pin
