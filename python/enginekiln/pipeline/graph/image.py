"""The steps of an image: our Python with a lane's whole runtime, or a patch to a base's engine."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from enginekiln.base.derived import size_and_mtime
from enginekiln.base.errors import InputError
from enginekiln.base.folders import lock_path
from enginekiln.base.reporting import note
from enginekiln.engines import ENGINES
from enginekiln.fetch.image_packages import packages_in
from enginekiln.fetch.origins.image import is_in_an_image, open_filesystem
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.image_settings import ImageFile, ImageSettings
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import Target
from enginekiln.oci import blobs
from enginekiln.oci.filesystem import Filesystem
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.graph.installed import patch_layer
from enginekiln.pipeline.graph.package import step_name
from enginekiln.pipeline.graph.prebuild import wheels_with_modules
from enginekiln.pipeline.graph.runtime import Runtime
from enginekiln.pipeline.step import Argument, Cache, Data, Output, Step, Tool
from enginekiln.steps.image import declared
from enginekiln.steps.image.settings import require_cpu, require_image_of, require_usable, server_of
from enginekiln.steps.image.wheels import layer_kind_of

_LAYERS = Cache(lambda key: blobs.cache_path(f"layers-{key}"), size_and_mtime)
_LARGE_FILE = 256 << 10


def image(graph: Graph, archs: Archs) -> Step:
    """Return the step that writes the image. If the base has an engine, that one is patched."""
    spec = graph.engine.spec
    settings = _declared_settings(spec)
    own_files = settings.loaded_files()
    files, engine = _open_base(spec, graph.base)
    on_base = {"base": files.image.name, "base_sha256": files.image.sha256} if files else {}
    arguments: dict[str, Argument]
    if files and engine:
        layers = [patch_layer(graph.all_series, graph.runner, files, engine, archs)]
        arguments = {"target": spec.target.on(*archs)}
    else:
        if files:
            require_usable(files, graph.runtime.lane.target)
        whole = graph.runtime
        lane = whole.lane
        require_image_of(lane)  # Before any work is done.
        layers = [*_package_layers(whole, archs), *_runtime_layers(whole.unchanged)]
        layers += _conda_layers(lane.cpu, has_base=bool(files))
        arguments = {"target": lane.target.on(*archs), "lane": lane}
    arguments["layers"] = [*layers, *_file_layers(own_files, on_base.get("base"), spec.target)]
    if config := declared.as_config(settings):
        arguments["declared_config"] = Data("config.json", json.dumps(config).encode())
    if recipe := spec.recipe:
        arguments |= {
            "server_arguments": server_of(spec.release).arguments_for(recipe.model, recipe.args),
            "variables": [f"{name}={value}" for name, value in recipe.env.items()],
            "is_recipe": True,
        }
    return Step(
        step_name("lane", archs, "image"),
        "image.packing.write_image",
        {**arguments, **on_base, "name": spec.name, "release": spec.release},
        f"Writing the image of {spec.name}",
        placement="in place",
    )


def _declared_settings(spec: Spec) -> ImageSettings:
    own = spec.lane.image() if spec.lane else ImageSettings()
    settings = declared.combined(own, spec.recipe, server_of(spec.release)) if spec.recipe else own
    if settings.packages:
        raise InputError(f"the system package {settings.packages[0]} is not pinned. Remove it.")
    return settings


def _file_layers(
    files: Mapping[str, ImageFile], base: str | None, target: Target
) -> Iterator[Output]:
    """Pack the declared files. Each large one has its own layer, which other edits leave alone."""
    groups: dict[str, list[str]] = {}
    for path, file in sorted(files.items()):
        is_large = isinstance(file.source, bytes) and len(file.source) > _LARGE_FILE
        groups.setdefault(path if is_large else "", []).append(path)
    # The small ones come last, so that the modes of the declared folders hold.
    for number, (_, paths) in enumerate(sorted(groups.items(), reverse=True)):
        listing, contents = [], list[Data]()
        for path in paths:
            source, mode, link, owner = files[path]
            listing.append((path, mode, link, owner, None if source is None else len(contents)))
            contents += [Data(str(len(contents)), source)] if isinstance(source, bytes) else []
        arguments: dict[str, Argument] = {
            "listing": Data("listing.json", json.dumps(listing).encode()),
            "contents": contents,
            "base": base,
            "target": target,
        }
        name, message = f"lane.files_{number}", "Packing the declared files"
        placement = "in place" if base else ""
        yield Step(name, "image.files.pack_files", arguments, message, placement=placement).output


def _open_base(spec: Spec, base: str | None) -> tuple[Filesystem | None, str]:
    """Return the files of the base image, if any, and the name of the engine that it holds."""
    wheel, engine = spec.release.wheel, ""
    if is_in_an_image(wheel) and not base:
        base, _, engine = str(wheel.location).rpartition("#")
    if not base:
        return None, ""
    files = open_filesystem(base.removeprefix("oci:"), spec.target.cpu)
    require_cpu(files.image, spec.target.cpu)
    servers = {name for name, each in ENGINES.items() if each.serves}
    if not engine and (found := servers & {package.name for package in packages_in(files)}):
        engine = wheel.name if wheel.name in found else min(found)
    return files, engine


def _layers(name: str, function: str, arguments: Mapping[str, Argument], what: str) -> Step:
    """Return a cached step of `steps.image`."""
    arguments = {"python": Tool("python"), **arguments}
    message = f"Packing {what}"
    return Step(name, f"image.{function}", arguments, message, cache=_LAYERS, memory_gb=2)


def _package_layers(runtime: Runtime, archs: Archs) -> Iterator[Output]:
    """Give each built package a layer for its pruned wheel, and small ones for what changes."""

    def changes(wheel: Output, pruned: Output | None) -> Step:
        arguments = {"built": wheel, "pruned": pruned, "lane": runtime.lane}
        what = f"the changes in {wheel.file}"
        return _layers(f"{wheel.step.name}.layers", "wheels.pack_changes", arguments, what)

    for package in runtime.packages:
        pruned = package.prune(archs).output
        wheel, *others = wheels_with_modules(runtime.modules, package, archs)
        for step in (changes(wheel, pruned), *(changes(other, None) for other in others)):
            # The engine's patches change with every edit, and would only fill the cache.
            yield (replace(step, cache=None) if package is runtime.packages[0] else step).output
        name, what = f"{pruned.step.name}.layers", str(package.spec.release)
        yield _layers(name, "wheels.pack_base", {"pruned": pruned}, what).output
    for wheel in runtime.warm_caches(archs):
        yield replace(changes(wheel, None), arch=wheel.step.arch).output


def _runtime_layers(pins: Mapping[Pin, Pin | Output]) -> Iterator[Output]:
    """Pack the unchanged wheels in a few layers, which all architectures share."""
    for kind in sorted(set(map(layer_kind_of, pins))):
        name, wheels = kind.name.lower(), [pins[pin] for pin in pins if layer_kind_of(pin) == kind]
        what = f"the {name} layer"
        step = _layers(f"lane.{name}", "wheels.pack_runtime", {"runtime": wheels}, what)
        yield replace(step, placement="in place").output


def _conda_layers(cpu: str, has_base: bool) -> Iterator[Output]:
    """Pack Python with its compilers and, unless a base image brings one, a root file system."""

    def pack(lock: str, what: str, python: Tool | None) -> Output:
        path = lock_path(lock, cpu)
        arguments = {
            "lock": Data(path.name, path.read_bytes()),
            "archives": read_lock(path),
            "zstd": Tool("zstd"),
            "python": python,
        }
        return _layers(f"lane.conda_{lock}", "packing.pack_conda", arguments, what).output

    if not lock_path("image", cpu).exists():
        raise InputError(f"enginekiln pins no Python for {cpu} images. Build a bundle instead.")
    yield pack("image", "Python and the compilers", Tool("python"))
    if not has_base:
        yield pack("system", "the system", None)
        if "bash" not in {pin.name for pin in read_lock(lock_path("system", cpu))}:
            note(
                f"no shell is pinned for {cpu}, and ninja needs one to compile a kernel that is "
                "not prebuilt. If your model has such kernels, give --base, as in ubuntu:24.04"
            )
