"""The steps of an image: our Python with a lane's whole runtime, or a patch to a base's engine."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from enginekiln.base.errors import InputError
from enginekiln.engines import ENGINES
from enginekiln.fetch.image_packages import packages_in
from enginekiln.fetch.origins.image import is_in_an_image, open_filesystem
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import Archs
from enginekiln.lanes import system_packages
from enginekiln.lanes.image_settings import ImageSettings
from enginekiln.lanes.specs import Spec
from enginekiln.oci.filesystem import Filesystem
from enginekiln.pipeline.graph import Graph, image_system
from enginekiln.pipeline.graph.image_system import layer_step
from enginekiln.pipeline.graph.installed import patch_layer
from enginekiln.pipeline.graph.package import step_name
from enginekiln.pipeline.graph.runtime import Runtime
from enginekiln.pipeline.step import Argument, Data, Output, Step, Tool
from enginekiln.steps.image import declared
from enginekiln.steps.image.settings import require_cpu, require_usable, server_of
from enginekiln.steps.image.wheels import layer_kind_of


def image(graph: Graph, archs: Archs) -> Step:
    """Return the step that writes the image. If the base has an engine, that one is patched."""
    spec = graph.engine.spec
    settings = spec.lane.image() if spec.lane else ImageSettings()
    if spec.recipe:
        settings = declared.combined(settings, spec.recipe, server_of(spec.release))
    own_files = settings.loaded_files()
    running = settings.extended(ImageSettings(env=spec.recipe.env if spec.recipe else {}))
    declared.require_no_engine_file(own_files, running, spec.release.wheel.name)
    pins = system_packages.pinned(spec.lane, spec.recipe, spec.target.cpu) if spec.lane else []
    files, engine = _open_base(spec, graph.base)
    on_base = {"base": files.image.name, "base_sha256": files.image.sha256} if files else {}
    system: image_system.System = on_base
    offering, lane = image_system.package_layers(pins), None
    if files and engine:
        target = spec.target
        layers = [patch_layer(graph.all_series, graph.runner, files, engine, archs)]
    else:
        lane = graph.runtime.lane
        target = lane.target
        server_of(lane.release)  # Refuses a package that is no engine, before any work is done.
        if not files and target.backend.needs_system_runtime:
            raise InputError(
                f"an image for {target.backend.platform} needs its libraries from a base. Name "
                "the engine's image as `oci:IMAGE`, or give --base an image that has them."
            )
        offering += image_system.python_layers(target)
        if files:
            require_usable(files, target)
        layers = [] if files else [image_system.system_layer(target, pins)]
        system = on_base or {"system": layers[0]}
        python = image_system.bytecode_python(lane.python)
        layers += _package_layers(graph.runtime, archs, python)
        layers += _runtime_layers(graph.runtime.unchanged, python)
    if offering:
        layers += [*offering, image_system.link_layer(offering, system, bool(lane), target)]
    layers += image_system.file_layers(own_files, system, target)
    arguments: dict[str, Argument] = {"target": target.on(*archs), "layers": layers, "lane": lane}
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


def _package_layers(runtime: Runtime, archs: Archs, python: Tool | Output) -> Iterator[Output]:
    """Give each built package a layer for its pruned wheel, and small ones for what changes."""

    def changes(wheel: Output, pruned: Output | None) -> Step:
        arguments = {"built": wheel, "pruned": pruned, "lane": runtime.lane, "python": python}
        what = f"the changes in {wheel.file}"
        return layer_step(f"{wheel.step.name}.layers", "wheels.pack_changes", arguments, what)

    for package in runtime.packages:
        pruned = package.prune(archs).output
        wheel, *others = runtime.wheels_of(package, archs)
        for step in (changes(wheel, pruned), *(changes(other, None) for other in others)):
            # The engine's patches change with every edit, and would only fill the cache.
            yield (replace(step, cache=None) if package is runtime.packages[0] else step).output
        name, what = f"{pruned.step.name}.layers", str(package.spec.release)
        yield layer_step(
            name, "wheels.pack_base", {"pruned": pruned, "python": python}, what
        ).output
    for wheel in runtime.warm_caches(archs):
        yield replace(changes(wheel, None), arch=wheel.step.arch).output


def _runtime_layers(pins: Mapping[Pin, Pin | Output], python: Tool | Output) -> Iterator[Output]:
    """Pack the unchanged wheels in a few layers, which all architectures share."""
    for kind in sorted(set(map(layer_kind_of, pins))):
        name, wheels = kind.name.lower(), [pins[pin] for pin in pins if layer_kind_of(pin) == kind]
        what = f"the {name} layer"
        arguments: dict[str, Argument] = {"runtime": wheels, "python": python}
        step = layer_step(f"lane.{name}", "wheels.pack_runtime", arguments, what)
        yield replace(step, placement="in place").output
