"""The steps that pack the changes to a base image's packages, and that put all layers together."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from enginekiln.base.document import Fields
from enginekiln.base.sharing import link_or_copy
from enginekiln.fetch.image_packages import chosen_package, packages_at
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.target import Target
from enginekiln.oci.image import Image
from enginekiln.steps.image import declared, imports, layout
from enginekiln.steps.image.installing import Scheme
from enginekiln.steps.image.layer import LayerSet
from enginekiln.steps.image.overlay_layer import OverlayLayer
from enginekiln.steps.image.settings import (
    open_base,
    require_python_on_path,
    server_of,
    settings,
    with_recipe,
)
from enginekiln.wheels.wheel import Wheel


def patch_installed(
    *,
    base: str,
    base_sha256: str,
    engine: str,
    built: Sequence[Path],
    originals: Sequence[Path] = (),
    added: Sequence[Path] = (),
    removed: Sequence[str] = (),
    lane: Lane | None = None,
    target: Target,
    python: Path | None = None,
    out: Path,
) -> None:
    """Write one layer that changes the packages of the Python that has the install `engine`.

    `originals` are copies of installed packages, and each is replaced by the wheel in `built`
    that was made from it. The other wheels in `built`, and the lane's wheels in `added`, are
    installed whole. `removed` names the packages that they replace, and those that go.
    """
    files = open_base(base, base_sha256, target.cpu)
    own = chosen_package(files, engine, ())
    installed, layer = packages_at(files, own.site) | {own.name: own}, OverlayLayer(files, own.site)
    with ExitStack() as stack:
        ours, copies, pinned = (
            {Pin.of_wheel(path.name).name: stack.enter_context(Wheel(path)) for path in paths}
            for paths in (built, originals, added)
        )
        for name, copy in copies.items():
            layer.patch(installed[name], copy, ours.pop(name))
        for name in removed:
            layer.remove(name)
        for name, wheel in sorted((pinned | ours).items()):
            layer.add(wheel, lane.pin_of(name) if lane and name not in ours else None)
        layer.write(python, out)


def _checked_settings(contents: layout.ImageContents, base: Image, lane: Lane | None) -> Fields:
    """Check that the finished image imports what we put into it, and return its final settings."""
    files = imports.finished_image(base, contents.layers, contents.settings)
    if lane:
        files = imports.with_runtime_first(files, site := Scheme.of(lane.python).site)
        imports.require_imported(files, site, imports.runtime_sources(files, site))
    for changes in (each.changes for each in contents.layer_sets if each.changes):
        imports.require_imported(files, changes.site, changes.sources)
    return dict(files.image.config["config"])


def _recipes_config(
    config: Fields,
    own: Fields,
    release: Release,
    arguments: Sequence[str],
    variables: Sequence[str],
) -> Fields:
    """Start the server with a recipe's arguments, through the declared entry point if any."""
    start = {key: own[key] for key in ("Entrypoint", "Cmd") if key in own}
    config = declared.applied(config, {key: own[key] for key in own if key not in start})
    server = server_of(release)
    if start and not arguments:
        return declared.applied(config, start) | {
            "Env": with_recipe(config, server, (), variables)["Env"]
        }
    if start.get("Entrypoint"):
        config, server = {**config, "Entrypoint": []}, server._replace(command=start["Entrypoint"])
    return with_recipe(config, server, arguments, variables)


def write_image(
    *,
    name: str,
    release: Release,
    target: Target,
    layers: Sequence[Path],
    lane: Lane | None = None,
    base: str = "",
    base_sha256: str = "",
    declared_config: Path | None = None,
    is_recipe: bool = False,
    server_arguments: Sequence[str] = (),
    variables: Sequence[str] = (),
    replace: bool = False,
    out: Path,
) -> tuple[str, str]:
    """Write an OCI layout, and return the image's digest and its name in Docker.

    With a `lane`, the image has that runtime and starts its engine. Otherwise it starts as `base`
    does. `declared_config` then changes that. A recipe's image starts the engine with
    `server_arguments` and `variables`. With `replace`, `out` is the user's folder, and may hold an
    earlier image.
    """
    image = open_base(base, base_sha256, target.cpu).image if base else None
    config = settings(lane, image) if lane else (image and image.config.get("config")) or {}
    own_config = json.loads(declared_config.read_bytes()) if declared_config else {}
    if not is_recipe:
        config = declared.applied(config, own_config)
    else:
        config = _recipes_config(config, own_config, release, server_arguments, variables)
    if lane:
        require_python_on_path(config)
    sets, pins = list(map(LayerSet.read, layers)), lane.runtime if lane else ()
    contents = layout.ImageContents(name, release, target, sets, pins, config, image)
    if image:
        contents = contents._replace(settings=_checked_settings(contents, image, lane))
    if replace:
        return layout.write_layout(contents, out), contents.tag
    own = {layer.path.name for layer in contents.layers}

    def link(source: Path, blob: Path) -> None:
        if blob.name in own:
            # A hard link would change the file's status, and Bazel would hash it again.
            blob.symlink_to(source)
        else:  # The base's layers are in the cache, which the user may prune.
            link_or_copy(source, blob)

    return layout.fill(contents, out, link), contents.tag
