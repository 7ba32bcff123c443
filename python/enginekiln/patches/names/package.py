"""Finds the modules of a wheel as Python's import system would, and parses each only on demand."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from enginekiln.patches.names.outline import Outline, parse
from enginekiln.patches.names.skimming import skim
from enginekiln.patches.patching import Files
from enginekiln.wheels.wheel import Wheel

# For searches of the text: what stands between a `from` statement's module and one of its names.
IMPORT_LIST = r"import\b\s*(?:\((?:[^)#]|#.*\n)*?|(?:\\\n|.)*?)"
_MODULE_FILE = re.compile(r"([\w/]+?)(/__init__)?(\.py|\.pyc|(?:\.[\w-]+)?\.so)")


def module_name(path: str) -> str | None:
    """Return the name by which a file of a wheel is imported, or None if it is no module."""
    found = _MODULE_FILE.fullmatch(path)
    return found and found[1].replace("/", ".")


class Reading(NamedTuple):
    """How the modules of a package are read."""

    lazy_annotations: bool  # Whether its Python evaluates annotations only on demand.
    skims: bool  # Whether outlines are made from skimmed sources, which is quick and not exact.


class Module:
    """One module. A namespace package has no `path`, and a compiled module has no `source`."""

    def __init__(self, name: str, path: str, source: bytes | None, reading: Reading) -> None:
        self.name, self.path, self.source, self._reading = name, path, source, reading
        self.is_package = not path or "/__init__." in path
        self.package = name if self.is_package else name.rpartition(".")[0]

    @cached_property
    def skimmed(self) -> bytes | None:
        """The source without the bodies of its functions."""
        return self.source and skim(self.source)

    def syntax(self) -> ast.Module | None:
        """Parse the module. The result is not kept, as it slows every garbage collection."""
        return None if self.source is None else parse(self.source)

    @cached_property
    def outline(self) -> Outline | None:
        """The module's top level, or None if it cannot be read."""
        tree = (self._reading.skims and self.skimmed and parse(self.skimmed)) or self.syntax()
        if not tree:
            return None
        return Outline(tree, self.name, self.package, self._reading.lazy_annotations)

    @property
    def exports(self) -> list[str] | None:
        """The names in `__all__`, if that is a literal which nothing in the module changes."""
        is_constant = self.source and self.source.count(b"__all__") == 1
        return self.outline.listed if is_constant and self.outline else None


class Package:
    """The modules of a wheel, after `changes` to its files."""

    def __init__(self, wheel: Wheel, changes: Files, reading: Reading) -> None:
        self._wheel, self.changes, self._reading = wheel, changes, reading
        self._modules: dict[str, Module | None] = {}

    def _has(self, path: str) -> bool:
        return bool(self.changes.get(path, path in self._wheel))

    def _read(self, path: str) -> bytes:
        return file.data if (file := self.changes.get(path)) else bytes(self._wheel.read(path))

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(filter(self._has, {*self._wheel.names, *self.changes}))

    @cached_property
    def _compiled(self) -> dict[str | None, str]:
        return {module_name(path): path for path in self._paths if path.endswith((".so", ".pyc"))}

    def find(self, name: str) -> Module | None:
        """Return the module with this absolute name, if the wheel has it."""
        if name not in self._modules:
            self._modules[name] = self._load(name)
        return self._modules[name]

    def _load(self, name: str) -> Module | None:
        stem = name.replace(".", "/")
        if name in self._compiled:
            return Module(name, self._compiled[name], None, self._reading)
        for path in filter(self._has, (f"{stem}/__init__.py", f"{stem}.py")):
            return Module(name, path, self._read(path), self._reading)
        return Module(name, "", b"", self._reading) if stem in self._folders else None

    @cached_property
    def _folders(self) -> set[str]:
        parents = [folder.split("/") for folder in {p.rpartition("/")[0] for p in self._paths}]
        return {"/".join(parts[: at + 1]) for parts in parents for at in range(len(parts))}

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        return {path: self._read(path) for path in self._paths if path.endswith(".py")}

    def mentioning(self, word: str) -> Iterator[Module]:
        """Yield the modules whose text has this word. The first call unpacks every source."""
        wanted = word.encode()
        for path in (path for path, source in self._sources.items() if wanted in source):
            if (name := module_name(path)) and (module := self.find(name)) and module.path == path:
                yield module
