"""Provides stub modules for the runtime's packages, which are not installed in the sandbox.

A stub knows only its path and its version. Any other attribute is an `Unknown`.
"""

from __future__ import annotations

import json
import operator
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_PACKAGES: dict[str, str] = json.loads(os.environ["ENGINEKILN_REQUIRED"])
_MODULES: dict[str, list[str]] = json.loads(os.environ["ENGINEKILN_MODULES"])
# What an earlier `pip install` of the same run has asked for counts as installed.
with open(os.environ["ENGINEKILN_LOG"], errors="replace") as _log:
    for _given, _pinned in re.findall(r"(?m)^adds ([\w.-]+) (.*)", _log.read()):
        _name = re.sub(r"[-_.]+", "-", _given.lower())
        _PACKAGES[_name] = _pinned or _PACKAGES.get(_name, "")
_REQUIRED = {
    module: version
    for name, version in _PACKAGES.items()
    for module in _MODULES.get(name, [name.replace("-", "_")])
}
_OPTIONAL = ("usercustomize", "org", "_wmi")  # The standard library tries to import these.
# `_lazy_modules` runs a top-level statement of one of the engine's modules only when a script needs
# its result, and lists that module here meanwhile. Such a statement may fail harmlessly, so nothing
# is logged for it, and it may not turn an unknown value into text.
evaluating: list[str] = []


def log(kind: str, name: str) -> None:
    """Add a line to the log, from which enginekiln warns of a script's effects or refuses them.

    The kinds are:
    - `stub`: a package was imported as a stub. `absent`: one was asked for and is not installed.
    - `needs`, `text`: an unknown value was used for a decision, or was turned into text.
    - `calls`: a stub's function was called, and did nothing.
    - `installs`: a package would be added or removed. `replaces`: that package may be the engine.
    - `pip`, `adds`, `apt`, `drops`, `venv`: the details of such a request, for a Dockerfile.
    - `variable`, `metadata`: a variable or a package's metadata was asked for, and is not there.
    - `searches`: Python code listed site-packages. `history`: git was asked about commits.
    - `call`: the command and the variables with which the server would have started.
    - `diff`: the files that a diff names, before and after it was applied.
    - `network`, `system`: a command would need the network, or would only configure the system.
    - `link`: a link in site-packages was replaced with a copy.
    - `unfound`: a module was imported that is neither here nor in the standard library.
    - `worked`, `failed`: how the applying of a diff, or a Python script, ended.
    - `edits`: the Python with this process number opened a file of the engine to write it.
    """
    if not evaluating:
        with open(os.environ["ENGINEKILN_LOG"], "a") as file:
            print(kind, name, file=file)


class Unknown:
    """A value that only a real package could give.

    A script can pass it on and print it. A script that makes a decision by it is stopped.
    """

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Unknown:
        if name.startswith(("__", "_Unknown")):  # The second is our own name, mangled.
            raise AttributeError(name)
        return Unknown(f"{self.__name}.{name}")

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()

    def _same(self, *arguments: object, **named: object) -> Unknown:
        return self

    def __call__(self, *arguments: object, **named: object) -> Unknown:
        log("calls", self.__name)
        return self

    def _refuse(self, *arguments: object) -> NoReturn:
        log("needs", self.__name)
        raise SystemExit(f"{self.__name} is not known: only the engine's own files are installed")

    def _text(self, *arguments: object) -> str:
        if evaluating:
            self._refuse()
        log("text", self.__name)
        return f"<unknown to enginekiln: {self.__name}>"

    __getitem__ = __or__ = __ror__ = __truediv__ = __add__ = __radd__ = _same
    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _refuse
    __iter__ = __len__ = __index__ = __float__ = _refuse
    __repr__ = __format__ = __fspath__ = _text
    __hash__ = object.__hash__


def _by_version(compare: Callable[[Any, Any], bool]) -> Callable[[str, Any], bool]:
    def method(own: str, other: str | tuple[int, ...]) -> bool:
        from packaging.version import Version  # noqa: PLC0415 - few scripts need it

        text = other if isinstance(other, str) else ".".join(map(str, other))
        return compare(Version(own), Version(text))

    return method


class _TorchVersion(str):
    """Compares as a version and not as text, as `torch.__version__` does."""

    __lt__, __le__ = _by_version(operator.lt), _by_version(operator.le)
    __gt__, __ge__ = _by_version(operator.gt), _by_version(operator.ge)


class StubLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        name, unknown = module.__name__, Unknown(module.__name__)
        log("stub", name.partition(".")[0])
        version = _REQUIRED.get(name) or Unknown(f"{name}.__version__")
        if name == "torch" and _REQUIRED[name]:
            version = _TorchVersion(version)
        vars(module).update(__version__=version, __getattr__=unknown.__getattr__)


class Finder:
    """Imports each package of the runtime as a stub."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _REQUIRED:
            if not path and name not in _OPTIONAL and name not in sys.stdlib_module_names:
                log("unfound", name)
            return None
        folder = os.path.join(os.environ["ENGINEKILN_SITE"], *name.split("."))
        spec = ModuleSpec(name, StubLoader(), origin=os.path.join(folder, "__init__.py"))
        spec.has_location, spec.submodule_search_locations = True, [folder]
        sys.path_importer_cache[folder] = None  # Do not search there.
        return spec

    @staticmethod
    def find_distributions(context: Any) -> list[object]:  # noqa: ANN401 - slow to import
        """Log a search for a package's metadata. It gets here only if it has found none."""
        if context.name:
            log("metadata", context.name)
        return []
