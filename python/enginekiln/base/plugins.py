"""Finds the members of a family, such as the engines, each of which is one module."""

import importlib
from typing import Any


def load(package: str, modules: tuple[str, ...], attribute: str) -> dict[str, Any]:
    """Each module's `attribute`, by its `name`."""
    loaded = (getattr(importlib.import_module(f"{package}.{name}"), attribute) for name in modules)
    return {member.name: member for member in loaded}
