"""The folder that a Dockerfile copies from."""

import os
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.base.text import decode_saved
from enginekiln.importer.dockerfiles.recipe import Recipe
from enginekiln.importer.dockerfiles.volume import Volume, matcher
from enginekiln.importer.scripts.belongings import folders_up_from

_LEVELS = 3


def open_context(recipe: Recipe, named: Path | None) -> Volume:
    if named and not named.is_dir():
        raise InputError(f"{named} is not a folder. Give --context what `docker build` gets.")
    folder = named or _likeliest(recipe)
    own = recipe.path.with_name(f"{recipe.path.name}.dockerignore")
    for path in (own, folder / ".containerignore", folder / ".dockerignore"):
        if path.is_file():
            lines = decode_saved(path.read_bytes(), path).splitlines()
            return Volume(folder.resolve(), matcher(lines, path))
    return Volume(folder.resolve())


def _likeliest(recipe: Recipe) -> Path:
    """Its own folder, unless one above it in the same project has more of what it copies."""
    sources = [
        word.strip("\"'")
        for step in recipe.instructions
        if step.name in ("COPY", "ADD") and not any("--from" in flag for flag in step.flags)
        for word in step.args[:-1]
    ]
    folders = folders_up_from(recipe.path.parent.resolve())[: _LEVELS + 1]
    best = max(folders, key=lambda f: sum(bool(Volume(f).matches(word)) for word in sources))
    if best != folders[0]:
        note(f"the context is {os.path.relpath(best)}, which has what {recipe.path} copies")
    return best
