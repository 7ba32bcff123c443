"""Loads a family of interchangeable parts, such as the engines, where each part is one module."""

import importlib
from typing import Any


def load(package: str, modules: tuple[str, ...], attribute: str) -> dict[str, Any]:
    """Import the modules of a package, and return the object `attribute` of each, by its `name`."""
    loaded = (getattr(importlib.import_module(f"{package}.{name}"), attribute) for name in modules)
    return {member.name: member for member in loaded}
