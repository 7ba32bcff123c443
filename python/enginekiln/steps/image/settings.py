"""Sets an image's entry point and variables, and checks that a base image can run our runtime."""

from collections.abc import Sequence

from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.engines import engine_named
from enginekiln.engines.engine import Server, flag_value
from enginekiln.fetch.origins.image import open_filesystem
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.target import Target
from enginekiln.oci.filesystem import USUAL_PATH, Filesystem
from enginekiln.oci.image import Image
from enginekiln.oci.listing import FOLDER
from enginekiln.steps.image.installing import PREFIX
from enginekiln.steps.image.system import CACHE, HOME, MODELS, SERVE_OR_RUN, USER


def server_of(release: Release) -> Server:
    """Return how an engine is started, or refuse a package that is no engine."""
    engine = engine_named(release.wheel.name)
    if not (engine and engine.server):
        raise InputError(f"{release} has no server to start. Name an engine, or its lane.")
    return engine.server


def open_base(base: str, sha256: str, cpu: str) -> Filesystem:
    if (files := open_filesystem(base, cpu)).image.sha256 != sha256:
        raise InputError(f"the image {base} changed during the build. Build again.")
    return files


def settings(lane: Lane, base: Image | None) -> Fields:
    """Return the `config` section of the image, which extends that of its base."""
    server, given = server_of(lane.release), base.variables if base else {}
    driver = (backend := lane.target.backend).driver_mount
    variables = {
        "HF_HOME": f"/{MODELS}",
        "LANG": "C.UTF-8",
        "LD_LIBRARY_PATH": f"{driver}/lib:{driver}/lib64",
        **backend.container_variables(lane.target.cuda, given),
        "PATH": f"/{PREFIX}/bin:{given.get('PATH', f'{driver}/bin:{USUAL_PATH}')}",
        "HOME": f"/{HOME}",
        "TORCHINDUCTOR_CACHE_DIR": f"/{HOME}/.cache/torchinductor",
        # torch asks for the user's name, and most user ids are not in /etc/passwd.
        "USER": USER,
    }
    variables.pop("PYTHONHOME", None)  # It would give our Python the base's library and packages.
    command = list(server.command)
    inherited = (base.config.get("config") or {}) if base else {}
    return {key: value for key, value in inherited.items() if key != "Cmd"} | {
        "Entrypoint": [f"/{SERVE_OR_RUN}", *command, "--"] if server.runs_commands else command,
        "Env": [f"{name}={value}" for name, value in sorted(variables.items())],
        "ExposedPorts": {**(inherited.get("ExposedPorts") or {}), f"{server.port}/tcp": {}},
    }


def with_recipe(
    config: Fields, server: Server, arguments: Sequence[str], variables: Sequence[str]
) -> Fields:
    """Make an image's `config` start the server with a recipe's arguments and variables.

    The arguments of `docker run` come after the recipe's, so they win.
    """
    # Unless told otherwise, SGLang listens where nothing outside the container can reach it.
    has_host = flag_value(arguments, "--host") is not None
    command = [*server.command, *arguments, *(() if has_host else ("--host", "0.0.0.0"))]
    port = flag_value(arguments, "--port") or server.port
    is_wrapped = (config.get("Entrypoint") or [])[:1] == [f"/{SERVE_OR_RUN}"]
    merged = {line.partition("=")[0]: line for line in (*(config.get("Env") or ()), *variables)}
    return {key: value for key, value in config.items() if key != "Cmd"} | {
        "Entrypoint": [f"/{SERVE_OR_RUN}", *command, "--"] if is_wrapped else command,
        "Env": list(merged.values()),
        "ExposedPorts": {**(config.get("ExposedPorts") or {}), f"{port}/tcp": {}},
    }


def require_python_on_path(config: Fields) -> None:
    """Refuse declared variables with which the image would not find its server."""
    (path,) = (line.removeprefix("PATH=") for line in config["Env"] if line.startswith("PATH="))
    if f"/{PREFIX}/bin" not in path.split(":"):
        raise InputError(
            f"the declared PATH lacks /{PREFIX}/bin, which has Python and the engine. Write it "
            "like `PATH: /srv/bin:$PATH`, and in a recipe put it under `image: {env: ...}`."
        )


def require_cpu(image: Image, cpu: str) -> None:
    if image.cpu != cpu:
        raise InputError(
            f"the image {image.name} is for {image.cpu}, and this build is for {cpu}. "
            f"Give --cpu {image.cpu}, or name an image for {cpu}."
        )


def library(files: Filesystem, name: str) -> str | None:
    """Find a shared library in an image's system folders."""
    folders = (f"lib/{files.image.cpu}-linux-gnu", "lib64", "lib")
    paths = (f"{top}{folder}/{name}" for top in ("", "usr/") for folder in folders)
    return next(filter(files.is_file, paths), None)


def require_glibc(files: Filesystem, needed: str, user: str) -> None:
    """Refuse an image whose glibc is older than `needed`. `user` names what needs it."""
    libc = files.node(path) if (path := library(files, "libc.so.6")) else None
    own = libc.item.detail if libc else ""
    if not own or int(own.split(".")[1]) < int(needed.split(".")[1]):
        raise InputError(
            f"the image {files.image.name} has {f'glibc {own}' if own else 'no glibc'}, and {user} "
            f"needs glibc {needed} or later. Name a newer one, such as Ubuntu 24.04."
        )


def require_usable(files: Filesystem, target: Target) -> None:
    """Refuse a base image that our Python and runtime cannot be added to."""
    name = files.image.name
    require_glibc(files, target.glibc, "the runtime")
    if files.python not in (None, target.python):
        raise InputError(
            f"the image {name} has Python {files.python}, and the runtime is for {target.python}, "
            f"which would hide it and its packages. Name one with Python {target.python}, or none."
        )
    if not library(files, "libstdc++.so.6"):
        raise InputError(f"the image {name} has no libstdc++, which torch needs. Add it there.")
    if files.node(PREFIX):
        raise InputError(f"the image {name} already has /{PREFIX}. Name the base that it had.")
    for path in (PREFIX.partition("/")[0], CACHE):
        if files.real(path) != path or ((node := files.node(path)) and node.item.kind != FOLDER):
            raise InputError(f"/{path} is no folder in the image {name}. Name another base.")
