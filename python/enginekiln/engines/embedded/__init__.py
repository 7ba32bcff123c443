"""Code that runs inside an engine's own process, and so imports nothing from enginekiln."""

from pathlib import Path


def path(module: str) -> Path:
    return Path(__file__).with_name(f"{module}.py").absolute()
