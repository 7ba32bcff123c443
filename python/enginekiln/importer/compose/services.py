"""Reads one service of a Compose file, with its variables filled in."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import nodes

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import note, warn
from enginekiln.base.text import decode
from enginekiln.base.yaml_file import Value
from enginekiln.engines.engine import Engine
from enginekiln.importer.compose.text import interpolate, read_env_file, split_words

# Compose merges these by name or by target, and replaces each other key as a whole.
_MERGED = ("environment", "env_file", "volumes")
_MAX_DEPTH = 30  # Of services that extend each other, and of YAML's merges.


class Mount(NamedTuple):
    line: int
    source: Path | None  # None for a volume.
    target: str
    is_read_only: bool


class Service(NamedTuple):
    name: str
    image: str
    entrypoint: list[str] | None
    command: list[str] | None
    environment: dict[str, str]
    unset: list[str]  # The variables that it names, and that have no value.
    mounts: list[Mount]
    working_dir: str
    lines: dict[str, int]  # The line of each of its keys.


def split_source(named: str) -> tuple[Path, str]:
    """Split `FILE#SERVICE` into the file and the service's name, which may be left out."""
    file, _, name = (named, "", "") if os.path.exists(named) else named.rpartition("#")
    return Path(file or named), name if file else ""


def is_compose_file(named: str) -> bool:
    """Recognise a YAML file that has the key `services`."""
    path = split_source(named)[0]
    if path.suffix not in (".yml", ".yaml") or not os.path.isfile(path):
        return False
    return bool(re.search(r"(?m)^\W?services\W? *:", decode(path.read_bytes())))


def _mapping(given: Value, depth: int = 0) -> dict[str, Value]:
    """Return a mapping's values by key, with those that YAML's `<<` merges in."""
    own = given.mapping()
    if not (merged := own.pop("<<", None)):
        return own
    if depth > _MAX_DEPTH:
        raise merged.error("this mapping merges itself. Remove the `<<`.")
    for other in merged.items() if isinstance(merged.node, nodes.SequenceNode) else [merged]:
        own = _mapping(other, depth + 1) | own
    return own


def _line(value: Value) -> int:
    return int(value.node.start_mark.line) + 1


def _is_scalar(value: Value) -> bool:
    return isinstance(value.node, nodes.ScalarNode)


def _is_null(value: Value) -> bool:
    return str(value.node.tag).endswith(":null")


class ComposeFile:
    """A Compose file. As in Compose, the user's own variables come before those of `.env`."""

    def __init__(self, path: Path, given: Mapping[str, str]) -> None:
        self._path, self._variables = path, {**os.environ, **given}
        if (env_file := path.with_name(".env")).is_file():
            self._variables = read_env_file(env_file, self._variables) | self._variables
        self._inherited = os.environ.keys() - given.keys()
        self._used: dict[str, bool] = {}  # For each variable that was read, whether it was missed.
        self._services = self._services_in(path)

    @staticmethod
    def _services_in(path: Path) -> dict[str, Value]:
        services = _mapping(Value.read(path)).get("services")
        return _mapping(services) if services else {}

    def _look_up(self, name: str, has_default: bool) -> str | None:
        value = self._variables.get(name)
        self._used[name] = self._used.get(name, False) or (value is None and not has_default)
        return value

    def _text(self, value: Value) -> str:
        text, kind = value.text(), str(value.node.tag).rpartition(":")[2]
        with suppress(ValueError):  # Compose writes a plain number or boolean in its own way.
            if kind == "int":
                return str(int(re.sub(r"^0(?=\d)", "0o", text), 0))
            if kind == "float":
                return repr(float(text)).removesuffix(".0")
        try:
            return text.lower() if kind == "bool" else interpolate(text, self._look_up)
        except InputError as error:
            raise value.error(str(error)) from None

    def _layers(self, service: Value, depth: int = 0) -> list[dict[str, Value]]:
        """Return the keys of the services that this one extends, and last its own."""
        own = _mapping(service)
        if not (extends := own.pop("extends", None)):
            return [own]
        is_short = _is_scalar(extends)
        fields = {"service": extends} if is_short else _mapping(extends)
        file, name = (
            self._text(fields[key]) if key in fields else "" for key in ("file", "service")
        )
        path = service.path.parent / file if file else service.path
        other = self._services_in(path).get(name) if path.is_file() else None
        if not other or depth > _MAX_DEPTH:
            raise extends.error(
                f"it cannot extend the service {name!r} of {path}. Check that name."
            )
        return [*self._layers(other, depth + 1), own]

    def choose(self, name: str, engine: Engine) -> str:
        """Return the named service, or else the only one that mentions the engine."""
        names = [each for each in self._services if each == name]
        if not name:
            names = [each for each in self._services if self._runs(each, engine)]
            names = list(self._services) if len(self._services) == 1 else names
        if len(names) != 1:
            known = " ".join(names or self._services) or "none"
            raise UsageError(f"name a service as {self._path}#SERVICE. It has these: {known}")
        return names[0]

    def _runs(self, name: str, engine: Engine) -> bool:
        for layer in self._layers(self._services[name]):
            for value in filter(None, map(layer.get, ("image", "entrypoint", "command"))):
                words = value.items() if isinstance(value.node, nodes.SequenceNode) else [value]
                if any(engine.package in str(word.node.value).lower() for word in words):
                    return True
        return False

    def service(self, name: str) -> Service:
        """Read a service, and tell the user which of their own variables went into it."""
        layers, own = self._layers(self._services[name]), self._services[name]
        keys = {key: value for layer in layers for key, value in layer.items()}
        every = {key: [layer[key] for layer in layers if key in layer] for key in _MERGED}
        environment = dict(item for value in every["env_file"] for item in self._env_files(value))
        environment |= (item for value in every["environment"] for item in self._environment(value))
        mounts = (self._mount(item) for value in every["volumes"] for item in value.items())
        service = Service(
            name=name,
            image=self._text(keys["image"]) if "image" in keys else "",
            entrypoint=self._words(keys.get("entrypoint")),
            command=self._words(keys.get("command")),
            environment={name: text for name, text in environment.items() if text is not None},
            unset=[name for name, text in environment.items() if text is None],
            mounts=list({mount.target: mount for mount in mounts}.values()),
            working_dir=self._text(keys["working_dir"]) if "working_dir" in keys else "",
            lines={key: _line(v if v.path == self._path else own) for key, v in keys.items()},
        )
        if missed := [each for each, is_missed in self._used.items() if is_missed]:
            warn(f"{self._path} uses {', '.join(missed)}, which Compose too would leave empty")
        if taken := sorted(self._used.keys() & self._inherited):
            note(f"{self._path} takes {', '.join(taken)} from your environment")
        return service

    def _words(self, value: Value | None) -> list[str] | None:
        if not value or _is_null(value):
            return None
        if isinstance(value.node, nodes.SequenceNode):
            return list(map(self._text, value.items()))
        text = self._text(value)
        try:
            return split_words(text)
        except InputError as error:
            raise value.error(str(error)) from None

    def _environment(self, given: Value) -> Iterator[tuple[str, str | None]]:
        """Yield the variables. One with no value takes the user's own, if that is set."""
        if isinstance(given.node, nodes.SequenceNode):
            parts = (self._text(item).partition("=") for item in given.items())
            values = {name: value if has_value else None for name, has_value, value in parts}
        else:
            values = {n: None if _is_null(v) else self._text(v) for n, v in _mapping(given).items()}
        for name, value in values.items():
            yield name, self._look_up(name, True) if value is None else value

    def _env_files(self, given: Value) -> Iterator[tuple[str, str | None]]:
        values: dict[str, str] = {}
        for item in given.items() if isinstance(given.node, nodes.SequenceNode) else [given]:
            fields = {"path": item} if _is_scalar(item) else _mapping(item)
            path = item.path.parent / self._text(fields.get("path", item))
            if path.is_file():
                values |= read_env_file(path, values | self._variables)
            elif "required" not in fields or self._text(fields["required"]) != "false":
                raise item.error(f"there is no {path}. Make it, or remove this line.")
        yield from values.items()

    def _mount(self, item: Value) -> Mount:
        if _is_scalar(item):
            parts = re.split(r"(?<!^[A-Za-z]):", self._text(item))
            source, target, options = (*parts, "")[:3] if parts[1:] else ("", parts[0], "")
            is_read_only, is_path = "ro" in options.split(","), source.startswith((".", "/", "~"))
        else:
            fields = {k: self._text(v) for k, v in _mapping(item).items() if _is_scalar(v)}
            source, target = fields.get("source", ""), fields.get("target", "")
            is_read_only, is_path = fields.get("read_only") == "true", fields.get("type") == "bind"
        if not target.startswith("/"):
            raise item.error("a mount's target must be an absolute path. Correct it.")
        path = item.path.parent / os.path.expanduser(source) if is_path else None
        return Mount(_line(item), path, posixpath.normpath(target), is_read_only)
