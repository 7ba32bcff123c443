"""Code that runs inside an engine's own process, and so imports nothing from enginekiln."""

from pathlib import Path


def path(module: str) -> Path:
    """Return the file of one of this package's modules, to copy or to run."""
    return Path(__file__).with_name(f"{module}.py").absolute()
