"""Finds a Dockerfile's build context: the folder that its COPY instructions read from."""

import os
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.base.text import decode_saved
from enginekiln.importer.dockerfiles.chroot import Chroot, matcher
from enginekiln.importer.dockerfiles.parsing import Dockerfile
from enginekiln.importer.scripts.script_inputs import folders_up_from

_LEVELS = 3


def find_context(dockerfile: Dockerfile, named: Path | None) -> Path:
    """Return the folder `named`, or else the nearest one that has what the Dockerfile copies."""
    if named and not named.is_dir():
        raise InputError(f"{named} is not a folder. Give --context what `docker build` gets.")
    return named or Path(os.path.relpath(_likeliest(dockerfile)))


def open_context(dockerfile: Dockerfile, folder: Path) -> Chroot:
    """Open a context, less the files that Docker ignores."""
    own = dockerfile.path.with_name(f"{dockerfile.path.name}.dockerignore")
    for path in (own, folder / ".containerignore", folder / ".dockerignore"):
        if path.is_file():
            lines = decode_saved(path.read_bytes(), path).splitlines()
            return Chroot(folder.resolve(), matcher(lines, path))
    return Chroot(folder.resolve())


def _likeliest(dockerfile: Dockerfile) -> Path:
    """Choose the Dockerfile's folder, unless a parent in the project has more of what it copies."""
    copied = [
        word.strip("\"'")
        for step in dockerfile.instructions
        if step.name in ("COPY", "ADD") and not any("--from" in flag for flag in step.flags)
        for word in step.args[:-1]
    ]
    folders = folders_up_from(dockerfile.path.parent.resolve())[: _LEVELS + 1]
    best = max(folders, key=lambda f: sum(bool(Chroot(f).matches(word)) for word in copied))
    if best != folders[0]:
        note(f"the context is {os.path.relpath(best)}, which has what {dockerfile.path} copies")
    return best
