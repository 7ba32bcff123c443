"""Lets a script import the engine's modules to learn where they are, without running them."""

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

_PACKAGE, _VERSION = os.environ.get("ENGINEKILN_PACKAGE", "- -").split()


class _Outline(SourceFileLoader):
    """A module with an empty class for each of its definitions, which `inspect` can locate."""

    def exec_module(self, module: ModuleType) -> None:
        text = Path(self.path).read_text(errors="replace")
        for name in re.findall(r"^(?:class|def) ([A-Za-z]\w*|_[^\W_]\w*)", text, re.M):
            setattr(module, name, type(name, (), {"__module__": module.__name__}))
        if "__version__" in text or module.__name__ == _PACKAGE:
            vars(module)["__version__"] = _VERSION


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] == _PACKAGE else None
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _Outline(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
