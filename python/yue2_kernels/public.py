"""Finds public YuE2's modules through a pipeline, as programs vendor it under other names."""

import importlib
import importlib.util
import sys

from yue2_kernels.state import Module


def _package(pipe: Module) -> str | None:
    for base in type(pipe).__mro__:
        package = getattr(sys.modules.get(base.__module__), "__package__", None)
        if package and importlib.util.find_spec(f"{package}.modeling_yue2"):
            return str(package)
    return None


def is_public(pipe: Module) -> bool:
    return _package(pipe) is not None


def public_module(pipe: Module, name: str) -> Module:
    if not is_public(pipe):
        raise ValueError(f"this takes public YuE2's YuE2Pipeline, not a {type(pipe).__name__}")
    return importlib.import_module(f"{_package(pipe)}.{name}")
