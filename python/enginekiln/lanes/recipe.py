"""Reads recipes. A recipe, `recipes/NAME.yaml`, is one way to serve a model with a lane."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import project_folder
from enginekiln.base.private_files import is_secret_setting
from enginekiln.lanes.image_settings import ImageSettings, secret_error, variables_in
from enginekiln.lanes.lane import Lane, lane_files, workspace_root

if TYPE_CHECKING:
    from enginekiln.base.yaml_file import Value

RECIPES = Path("recipes")
_KEYS = ("lane", "model", "args", "env", "without", "modules", "image")
# It also names Bazel's targets and repositories. rules/private/repositories/lanes.bzl agrees.
_FILE = re.compile(r"([a-z][a-z0-9_.-]*)\.ya?ml")


class Recipe(NamedTuple):
    """A lane with a model, and the settings to serve it with."""

    path: Path
    lane: str
    model: str = ""  # A name on a model hub, or a folder on the machine that serves.
    args: tuple[str, ...] = ()  # For the engine's server.
    env: Mapping[str, str] = {}
    # Each of these two gives, for each name, the file and line that has it.
    without: Mapping[str, str] = {}  # The patches to leave out.
    modules: Mapping[str, str] = {}  # The modules to prebuild.
    image: ImageSettings = ImageSettings()  # What it adds to its lane's image.

    @classmethod
    def read(cls, path: Path, is_lane_checked: bool = True) -> "Recipe":
        """Read a recipe, and refuse one with an unknown key or lane, or with a secret."""
        from enginekiln.base.yaml_file import Value  # noqa: PLC0415 - slow, and lanes need none

        return cls.from_yaml(Value.read(path), is_lane_checked)

    @classmethod
    def from_yaml(cls, file: "Value", is_lane_checked: bool) -> "Recipe":
        fields, lanes = file.mapping(_KEYS), lane_files()
        if not (lane := fields.get("lane")) or (is_lane_checked and lane.text() not in lanes):
            fault = f"unknown lane {lane.text()!r}" if lane else "a recipe needs the key 'lane'"
            raise (lane or file).error(f"{fault}. Choose one of: {' '.join(lanes)}")

        def listed(key: str) -> "list[Value]":
            return fields[key].items() if key in fields else []

        recipe = cls(
            file.path,
            lane.text(),
            _model(fields["model"]) if "model" in fields else "",
            _arguments(listed("args")),
            variables_in(fields["env"]) if "env" in fields else {},
            {item.text(): item.where for item in listed("without")},
            {item.text(): item.where for item in listed("modules")},
        )
        if "image" in fields:
            return recipe._replace(image=ImageSettings.from_yaml(fields["image"], recipe.root))
        return recipe

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def root(self) -> Path:
        """The workspace that holds the recipe."""
        return self.path.parent.parent


def _model(value: "Value") -> str:
    if value.text().startswith("-"):
        raise value.error("'model' takes a model's name or folder. Put flags under 'args'.")
    return value.text()


def _arguments(items: "list[Value]") -> tuple[str, ...]:
    words = tuple(item.text() for item in items)
    for item, word, following in zip(items, words, (*words[1:], ""), strict=False):
        flag, has_value, value = word.partition("=")
        if word == "--":
            raise item.error("all of 'args' go to the server, so `--` has no use. Remove it.")
        if flag.startswith("-") and " " in flag:
            raise item.error(f"{word!r} is one argument. Put a comma between a flag and its value.")
        if flag.startswith("--") and is_secret_setting(flag, value if has_value else following):
            raise secret_error(item, flag)
    return words


def recipe_files() -> dict[str, Path]:
    """Return each recipe's file by name. The workspace's recipes hide the built-in ones."""
    roots = filter(None, (project_folder(), workspace_root() or Path()))
    paths = (path for root in roots for path in sorted((root / RECIPES).glob("*.y*ml")))
    return {path.stem: path for path in paths if _FILE.fullmatch(path.name)}


def known_names() -> list[str]:
    """List the names of all lanes and recipes."""
    return list(lane_files() | recipe_files())


def find(name: str) -> tuple[Lane, Recipe | None]:
    """Return the lane that a name means and, if it is a recipe's name, that recipe."""
    lanes, path = lane_files(), recipe_files().get(name)
    is_own = path and not path.is_absolute()
    if is_own and name in lanes:
        raise InputError(f"{path} has the name of the lane {name}. Rename the recipe.")
    if name in lanes:
        return Lane.read(lanes[name]), None
    if not path:
        raise UsageError(
            f"unknown lane or recipe {name!r}. Choose one of: {' '.join(known_names())}, "
            "or name a release, such as vllm==0.28.0"
        )
    if len(twins := [p for p in path.parent.glob(f"{name}.y*ml") if _FILE.fullmatch(p.name)]) > 1:
        raise InputError(f"{' and '.join(map(str, twins))} have one name. Rename or remove one.")
    recipe = Recipe.read(path)
    return Lane.read(lanes[recipe.lane]), recipe


def find_lane(name: str) -> Lane:
    """Return the lane with this name, or the lane of the recipe with this name."""
    return find(name)[0]
