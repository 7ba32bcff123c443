"""Applies a lane's and a recipe's settings to an image's config."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Server
from enginekiln.lanes.image_settings import ImageSettings, expanded
from enginekiln.lanes.recipe import Recipe


def combined(own: ImageSettings, recipe: Recipe, server: Server) -> ImageSettings:
    """Add a recipe's settings to its lane's. Refuse if its arguments might miss the server."""
    has_arguments = bool(recipe.model or recipe.args)
    if has_arguments and recipe.image.command:
        raise InputError(
            f"{recipe.path} has a command for its image, and also a model or arguments to start "
            "the server with. Keep only one of the two."
        )
    is_custom = own.entrypoint not in (None, (), server.command)
    if has_arguments and is_custom and recipe.image.entrypoint is None:
        raise InputError(
            f"the lane {recipe.lane} has an entry point of its own, which may not take the "
            f"server's arguments. If it does, repeat it in {recipe.path} as `image: {{entrypoint: "
            "[...]}`. To start the server without it, write `image: {entrypoint: []}`."
        )
    return own.extended(recipe.image)


def require_no_engine_file(paths: Iterable[str], settings: ImageSettings, package: str) -> None:
    """Refuse a declared Python file that would take the place of one of the patched engine's."""
    searched = (settings.workdir or "/", *settings.env.get("PYTHONPATH", "").split(":"))
    folders = {posixpath.normpath(posixpath.join(searched[0], entry)) for entry in searched}
    copies = {posixpath.join(f, package + end) for f in folders for end in ("/__init__.py", ".py")}
    for path in paths:
        if path in copies or re.search(rf"/(site|dist)-packages/{package}/.*\.py$", path):
            raise InputError(
                f"the image's file {path} would be imported as part of {package}. Remove it from "
                "`files`, and make it a patch with `enginekiln import`."
            )


def as_config(settings: ImageSettings) -> Fields:
    """Return the declared settings under the names that an image's config has for them."""
    commands = {"Entrypoint": settings.entrypoint, "Cmd": settings.command}
    others = {
        "Env": settings.env,
        "WorkingDir": settings.workdir,
        "User": settings.user,
        "Labels": settings.labels,
        "Healthcheck": settings.healthcheck,
        "ExposedPorts": {port: {} for port in settings.ports},
        "Volumes": {path: {} for path in settings.volumes},
        "StopSignal": settings.stop_signal,
    }
    given = {key: list(words) for key, words in commands.items() if words is not None}
    return given | {key: value for key, value in others.items() if value}


def applied(config: Fields, declared: Fields) -> dict[str, Any]:
    """Change a config by the result of `as_config`, as the same lines of a Dockerfile would."""
    kept = {k: v for k, v in config.items() if k != "Cmd" or "Entrypoint" not in declared}
    merged = {**kept, **declared}
    for key in declared.keys() & {"Labels", "ExposedPorts", "Volumes"}:
        merged[key] = {**(config.get(key) or {}), **declared[key]}
    if "Env" in declared:
        variables = dict(line.partition("=")[::2] for line in config.get("Env") or ())
        for name, value in declared["Env"].items():
            variables[name] = expanded(name, value, variables.get(name, ""))
        merged["Env"] = [f"{name}={value}" for name, value in variables.items()]
    return merged
