"""Turns the instructions that configure an image, and the files that it adds, into a lane's."""

import json
import os
import posixpath
import re
import stat
from collections import defaultdict
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.text import encode
from enginekiln.base.yaml_file import Value
from enginekiln.importer.change import listing
from enginekiln.importer.dockerfiles.base_image import UNKNOWN_FOLDER
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.importer.dockerfiles.instructions.unknowns import SCRATCH
from enginekiln.importer.dockerfiles.parsing import Instruction
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.unknown_effect import UnknownEffectError
from enginekiln.importer.ignored_files import is_bytecode
from enginekiln.importer.shell import SHELLS
from enginekiln.importer.storable import NAMED_LIKE_A_SECRET, has_private_name, too_large
from enginekiln.lanes.image_settings import FOLDER_MODE, ImageFile, ImageSettings, require_no_secret

SETTINGS = {"ENV", "CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER"}
SETTINGS |= {"STOPSIGNAL", "USER", "VOLUME"}


def declare(state: StageState, entry: Entry, fields: dict[str, object]) -> None:
    """Add to the image's settings. `fields` are written as in `images/LANE.yaml`."""
    try:
        text = encode(json.dumps(fields, ensure_ascii=False))
        added = ImageSettings.from_yaml(Value.parse(text, Path("-")), Path())
    except InputError as error:
        raise InputError(str(error).partition(": ")[2]) from None
    # Unlike one of the base image, a CMD of the same Dockerfile outlasts a later ENTRYPOINT.
    command = state.settings.command if added.command is None else added.command
    state.settings = state.settings.extended(added._replace(command=command))
    entry.declared += [*added.env] or [*fields]


def replay_setting(state: StageState, entry: Entry) -> None:
    """Replay one of the instructions in `SETTINGS`."""
    step, variables = entry.step, state.variables
    if step.name == "ENV":
        names = variables.assign(step.args)
        state.settings = state.settings._replace(
            env={name: text for name, text in state.settings.env.items() if name not in names}
        )
        declare(state, entry, {"env": {name: variables.lasting[name] for name in names}})
    else:
        declare(state, entry, _fields(state, step))


def _fields(state: StageState, step: Instruction) -> dict[str, object]:
    if step.name in ("CMD", "ENTRYPOINT"):
        if step.flags:
            raise InputError(
                f'{step.name} has no option {step.flags[0]}. Write it like ["a", "b"].'
            )
        words = step.args if step.json else [*state.shell, *step.args]
        return {"command" if step.name == "CMD" else "entrypoint": words}
    if step.name == "HEALTHCHECK":
        flags = dict(flag[2:].replace("-", "_").partition("=")[::2] for flag in step.flags)
        is_shell = step.args[0].upper() == "CMD" and not step.json
        test = ["CMD-SHELL" if is_shell else step.args[0].upper(), *step.args[1:]]
        return {"healthcheck": {"test": test, **flags}}
    if step.name == "MAINTAINER":
        return {"labels": {"maintainer": step.args[0]}}
    words = list(map(state.variables.expand, step.args))
    if step.name == "LABEL":
        return {"labels": dict(zip(words[::3], words[1::3], strict=True))}
    if step.name in ("USER", "STOPSIGNAL"):
        return {"user" if step.name == "USER" else "stop_signal": words[0]}
    return (
        {"ports": " ".join(words).lower().split()} if step.name == "EXPOSE" else {"volumes": words}
    )


def settings_of(state: StageState) -> ImageSettings:
    """Return what a replayed stage adds to its image, besides the changes to packages."""
    by_entry: dict[int, list[str]] = defaultdict(list)
    changed = (files.values() for edit in state.changes for files in edit.changes.values())
    patched = b"\0".join(file.data for some in changed for file in some if file)
    named = patched + encode(repr(state.settings))
    for path, entry in state.outside.items():
        is_gone = not os.path.lexists(state.rootfs.real(path))
        if is_gone or path in state.incomplete or "/.git/" in f"{path}/" or is_bytecode(path):
            continue
        if not SCRATCH.match(path) or encode(path) in named:
            by_entry[id(entry)].append(path)
        elif entry.step.name != "RUN" and not path.startswith(("/tmp/", "/var/tmp/")):
            entry.leave("it fills a cache, and the lane's image has its caches elsewhere")
    files: dict[str, ImageFile] = {}
    for paths in by_entry.values():
        with state.build.dockerfile.blaming((entry := state.outside[paths[0]]).step):
            files |= _files(state, entry, paths, patched)
    settings = state.settings._replace(files=files)
    _note_reliance_on_the_base(state, settings)
    if state.build.draft.has_lock and not state.build.options.force:
        _require_a_start(state, settings)
    return settings


def _files(
    state: StageState, entry: Entry, paths: list[str], patched: bytes
) -> dict[str, ImageFile]:
    """Read the files that an instruction has left outside the packages.

    `patched` is the content of all the files that the Dockerfile has changed in packages.
    """
    reals = {path: state.rootfs.real(path) for path in paths}
    if paths[0].startswith(f"{UNKNOWN_FOLDER}/"):
        entry.leave("its files go to the base image's working folder, so give it a WORKDIR")
        return {}
    settings = encode(repr(state.settings))
    named = [path for path in paths if encode(path) in patched or encode(path) in settings]
    sizes = {path: real.lstat().st_size for path, real in reals.items()}
    if large := too_large(sizes, named):
        entry.leave(f"mount {listing(list(large))}, which is too much for a repository")
    reals = {path: real for path, real in reals.items() if path not in large}
    _refuse_lookalikes(state, list(reals))
    files, private = {}, []
    for path, real in reals.items():
        mode = stat.S_IMODE(real.lstat().st_mode)
        if real.is_symlink():
            files[path] = ImageFile(link=os.readlink(real))
        elif real.is_file():
            require_no_secret(path, content := real.read_bytes())
            if content and has_private_name(path) and path not in named:
                private.append(path)
            else:
                files[path] = ImageFile(content, mode)
        elif real.is_dir() and (mode != FOLDER_MODE or not any(real.iterdir())):
            files[path] = ImageFile(mode=mode)
    if private:
        entry.leave(f"mount {listing(private)}, which is {NAMED_LIKE_A_SECRET}")
    entry.declared += [listing(list(files))] if files else []
    if needed := [path for path in files if files[path].source and encode(path) in patched]:
        entry.leave(f"a patch names {listing(needed)}, so provide that wherever you use no image")
    return files


def _refuse_lookalikes(state: StageState, paths: list[str]) -> None:
    """Refuse a file at a path like one of the engine's, as the image may have the engine there."""
    package = f"/{state.engine.package}/"
    for parent, found, rest in (path.rpartition(package) for path in paths):
        is_alike = found and package[1:] + rest in state.rootfs.engine_copy.paths
        if is_alike and not (state.base.is_site_known or state.changes):
            raise UnknownEffectError(
                f"writes {parent}{package}{rest}, which may be the engine's file",
                f"If the image has the engine there, add --site {parent}",
            )


def _require_a_start(state: StageState, settings: ImageSettings) -> None:
    """Refuse a user or a first program that the lane's image would lack."""
    last = {entry.step.name: entry.step for entry in state.entries.values()}
    user, base = settings.user.partition(":")[0], state.base
    is_made = any("useradd" in text or "adduser" in text for text in _left(state))
    if not re.fullmatch(r"\d*|root", user) and (is_made or not base.files):
        with state.build.dockerfile.blaming(last["USER"]):
            raise UnknownEffectError(f"needs the user {user}", "Give USER a number instead")
    if settings.entrypoint is None or not (words := settings.entrypoint or settings.command):
        return
    name, carried = posixpath.basename(words[0]), map(posixpath.basename, settings.files)
    if name in (*SHELLS, "env", *carried) or (base.files and base.files.is_file(words[0])):
        return
    is_python = re.fullmatch(rf"python[\d.]*|{state.engine.package}", words[0])
    has_others = any("the system's packages" in text for text in _left(state))
    if "/" in words[0] or (has_others and not is_python):
        with state.build.dockerfile.blaming(last["ENTRYPOINT" if settings.entrypoint else "CMD"]):
            what = f"starts {words[0]}, which the lane's image may not have"
            raise UnknownEffectError(what, "If you will add it to that image, add --force")


def _left(state: StageState) -> list[str]:
    return [text for entry in state.entries.values() for text in entry.left]


def _note_reliance_on_the_base(state: StageState, settings: ImageSettings) -> None:
    """Tell the user of settings that rely on something which only the base image has."""
    if state.base.files:  # The lane's image is that image.
        return
    site, command = encode(state.rootfs.site), settings.command or ("-",)
    is_unclear = settings.entrypoint is None and state.base.folder == UNKNOWN_FOLDER
    for entry in state.entries.values():
        name = entry.step.name
        if name == "CMD" and is_unclear and not command[0].startswith("-"):
            entry.leave("if the base image had no entry point, add `entrypoint: []`")
        if name in ("ENV", "CMD", "ENTRYPOINT"):
            words = " ".join(entry.step.args).split()
            paths = (posixpath.join(state.folder, word) for word in words)
            texts = [encode(entry.step.original), *(_content(settings, path) for path in paths)]
            if any(site in text for text in texts):
                entry.leave(f"it uses {state.rootfs.site}, and the lane's image has another path")


def _content(settings: ImageSettings, path: str) -> bytes:
    file = settings.files.get(posixpath.normpath(path))
    return file.source if file and isinstance(file.source, bytes) else b""
