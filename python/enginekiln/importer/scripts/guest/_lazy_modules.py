"""Lets a patch script import the engine's modules although torch and the rest are missing.

A module's top-level statements are not run on import. Each runs only when a name that it sets is
first used. If it then fails, the name gets an `Unknown` value.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from _stubs import StubLoader, Unknown, evaluating

_PACKAGE, _VERSION = os.environ["ENGINEKILN_PACKAGE"].split()
_INSTALLED = (_PACKAGE, *os.environ.get("ENGINEKILN_UNPACKED", "").split())
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MUTATING_METHODS = ("update", "append", "extend", "add", "insert", "setdefault", "pop", "remove")


def _bound(node: ast.AST) -> Iterator[str]:
    """Yield the global names that a statement sets, or whose lists and dicts it changes."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.value, ast.Name):
        is_set = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_set or getattr(node, "attr", "") in _MUTATING_METHODS:
            yield node.value.id
    elif not isinstance(node, _OWN_SCOPE):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _statements(module: ast.Module) -> Iterator[ast.stmt]:
    """Yield a module's statements, with each import split into one for each name."""
    for statement in module.body:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                yield single
        else:
            yield statement


class _LazyNames(dict):  # type: ignore[type-arg]
    """Serves as a module's builtins, where Python looks for each global that is not set yet."""

    def __init__(self, module: ModuleType, tree: ast.Module) -> None:
        self._module, self._globals = module, vars(module)
        self._waiting = [(statement, set(_bound(statement))) for statement in _statements(tree)]
        self._starred = [s for s, names in self._waiting if names == {"*"}]
        bound = {name for _, names in self._waiting for name in names}
        super().__init__({k: v for k, v in vars(builtins).items() if k not in bound})
        self._fallback: Any = None

    def __missing__(self, name: str) -> object:
        self._define(name)
        if name in self._globals:
            return self._globals[name]
        for star in self._starred:
            assert isinstance(star, ast.ImportFrom)
            origin = "." * star.level + (star.module or "")
            source = import_module(origin, self._globals["__package__"])
            if not name.startswith("_") and hasattr(source, name):
                return getattr(source, name)
        return vars(builtins)[name]

    def attribute(self, name: str) -> object:
        """Look up a name from outside the module. This becomes the module's `__getattr__`."""
        if name not in vars(builtins):
            try:
                return self[name]
            except KeyError:
                self._define("__getattr__")
        if self._fallback and not name.startswith("__"):
            return self._fallback(name)
        raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r}")

    def _define(self, name: str) -> None:
        """Run the statements that set `name`, and all others that set any name which those set."""
        wanted, size = {name}, 0
        while size < (size := len(wanted)):
            wanted.update(*(names for _, names in self._waiting if names & wanted))
        due = [(statement, names) for statement, names in self._waiting if names & wanted]
        self._waiting = [(s, names) for s, names in self._waiting if not names & wanted]
        for statement, names in due:
            if not any(map(self._run, self._forms(statement))):
                self._globals.update({n: Unknown(f"{self._module.__name__}.{n}") for n in names})
        if self._globals["__getattr__"] != self.attribute:
            self._fallback = self._globals["__getattr__"]
            self._globals["__getattr__"] = self.attribute

    def _forms(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        """Yield a statement, and then simpler forms of it that still let `inspect` find it."""
        yield statement
        if isinstance(statement, _DEFINITIONS):
            bare = copy.copy(statement)
            bare.decorator_list = []
            yield bare
            if isinstance(bare, ast.ClassDef):
                bare.bases, bare.keywords = [], []
                bare.body = [s for s in bare.body if isinstance(s, ast.FunctionDef)]
                yield bare

    def _run(self, statement: ast.stmt) -> bool:
        """Run a statement in the module, and say whether it worked."""
        evaluating.append(self._module.__name__)
        try:
            flags = __future__.annotations.compiler_flag
            code = compile(ast.Module([statement], []), self._globals["__file__"], "exec", flags)
            exec(code, self._globals)
        except (Exception, SystemExit):
            return False
        finally:
            evaluating.pop()
        defined = self._globals[statement.name] if isinstance(statement, _DEFINITIONS) else None
        return not isinstance(defined, Unknown)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        names = _LazyNames(module, ast.parse(self.get_data(self.path), self.path))
        vars(module).update(__builtins__=names, __getattr__=names.attribute)
        if module.__name__ == _PACKAGE:
            vars(module)["__version__"] = _VERSION


class Finder:
    """Imports the engine and its companions lazily, and their compiled modules as stubs."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in _INSTALLED else None
        if spec and spec.origin:
            is_source = spec.origin.endswith(".py")
            spec.loader = _Loader(name, spec.origin) if is_source else StubLoader()
        return spec
