"""Writes a lane's image settings and new recipes, as `Writes` for the caller's transaction."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, comments, resolver

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved, encode
from enginekiln.base.transaction import Writes
from enginekiln.base.yaml_file import Value
from enginekiln.lanes.image_settings import (
    FOLDER_MODE,
    HEALTH_TIMES,
    IMAGES,
    ImageFile,
    ImageSettings,
    default_mode,
    format_time,
    settings_path,
)
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.recipe import Recipe


class _TextResolver(resolver.VersionedResolver):
    """Keeps `True` and `0.90` as text, as our reader does, so a rewrite does not change them."""

    @property
    def versioned_resolver(self) -> dict[str, Any]:
        return {"": super().versioned_resolver[""]}


def add_to_lane(lane: Lane, added: ImageSettings) -> Writes:
    """Return the writes that add to a lane's image settings. The file keeps its comments."""
    path, earlier = settings_path(lane.root, lane.name), lane.image()
    if (settings := earlier.extended(added)) == earlier:
        return {}
    before = _fields(earlier, lane.root, lane.name)[0]
    after, writes = _fields(settings, lane.root, lane.name)
    document = _yaml().load(decode_saved(path.read_bytes(), path)) if path.exists() else None
    data = _render(_updated(document, before, after))
    ImageSettings.from_yaml(Value.parse(data, path), lane.root)
    _require_own(writes, earlier)
    settings.loaded_files()
    return writes | {path: data}


def new_recipe(recipe: Recipe) -> Writes:
    """Return the writes of a recipe's file, at `recipe.path`, and of its image's files."""
    image, writes = _fields(recipe.image, recipe.root, recipe.name)
    fields = {
        "lane": recipe.lane,
        "model": recipe.model,
        "args": list(recipe.args),
        "env": dict(recipe.env),
        "without": list(recipe.without),
        "modules": list(recipe.modules),
        "image": image,
    }
    data = _render({key: value for key, value in fields.items() if value})
    Recipe.from_yaml(Value.parse(data, recipe.path), is_lane_checked=False)
    _require_own(
        writes, Recipe.read(recipe.path).image if recipe.path.exists() else ImageSettings()
    )
    recipe.image.loaded_files()
    return writes | {recipe.path: data}


def leave_out(recipe: Recipe, patches: list[str]) -> Writes:
    """Return the write that adds patches to a recipe's `without`. The file keeps its comments."""
    document = _yaml().load(decode_saved(recipe.path.read_bytes(), recipe.path))
    document["without"] = [*recipe.without, *patches]
    return {recipe.path: _render(document)}


def _require_own(writes: Writes, earlier: ImageSettings) -> None:
    """Refuse to overwrite a file that the earlier settings do not name."""
    own = {file.source for file in earlier.files.values()}
    for path, data in writes.items():
        is_taken = path.is_dir() or (path.exists() and path.read_bytes() != data)
        if is_taken and (path not in own or path.is_dir()):
            raise InputError(f"{path} is in the way of a file for the image. Move it away.")


def _fields(settings: ImageSettings, root: Path, name: str) -> tuple[dict[str, Any], Writes]:
    """Return the settings as YAML has them, and the writes that store the files given as bytes."""
    writes: Writes = {}
    files = {}
    for path, file in settings.files.items():
        usual = FOLDER_MODE if file.source is None else None
        stored = file
        if isinstance(file.source, bytes):
            usual, copy = default_mode(file.source), root / IMAGES / name / path.lstrip("/")
            writes[copy], stored = file.source, file._replace(source=copy)
        files[path] = _file_fields(
            stored._replace(mode=None) if file.mode == usual else stored, root
        )
    fields = settings._asdict() | {"files": files, "healthcheck": _health(settings.healthcheck)}
    return {
        key: _in_one_line(value) if isinstance(value, tuple) else value
        for key, value in fields.items()
        if value or (key in ("entrypoint", "command") and value is not None)
    }, writes


def _file_fields(file: ImageFile, root: Path) -> object:
    fields = {
        "from": isinstance(file.source, Path) and str(file.source.relative_to(root)),
        "link": file.link,
        "mode": file.mode is not None and not file.link and f"{file.mode:03o}",
        "owner": any(file.owner) and "{}:{}".format(*file.owner),
    }
    given = comments.CommentedMap({key: value for key, value in fields.items() if value})
    given.fa.set_flow_style()
    return given["from"] if list(given) == ["from"] else given


def _health(check: Mapping[str, Any]) -> dict[str, object]:
    if not check:
        return {}
    times = {key: format_time(check[name]) for key, name in HEALTH_TIMES.items() if check.get(name)}
    retries = {"retries": str(check["Retries"])} if check.get("Retries") else {}
    return {"test": _in_one_line(tuple(check.get("Test") or ())), **times, **retries}


def _in_one_line(words: tuple[str, ...]) -> comments.CommentedSeq:
    listed = comments.CommentedSeq(words)
    listed.fa.set_flow_style()
    return listed


def _updated(document: object, before: object, after: object) -> object:
    """Change in the user's document only what differs between `before` and `after`."""
    if not (isinstance(document, dict) and isinstance(before, dict) and isinstance(after, dict)):
        return after
    for key in before.keys() - after.keys():
        document.pop(key, None)
    for key, value in after.items():
        if before.get(key) != value:
            document[key] = _updated(document.get(key), before.get(key), value)
    return document


def _yaml() -> YAML:
    yaml = YAML(pure=True)
    yaml.Resolver, yaml.preserve_quotes, yaml.width = _TextResolver, True, 1 << 20
    yaml.indent(sequence=4, offset=2)
    return yaml


def _render(document: object) -> bytes:
    _yaml().dump(document, out := io.StringIO())
    return encode(out.getvalue())
