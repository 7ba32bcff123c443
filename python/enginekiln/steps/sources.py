"""The steps that turn a release's downloads into the source tree that patches apply to."""

from pathlib import Path

from enginekiln.engines.sdist import index_sdist
from enginekiln.lanes.source_overlay import SOURCES, overlay_source


def index(*, sdist: Path, out: Path) -> None:
    """Repack an sdist as a zip file, from which single files can be read quickly."""
    index_sdist(sdist, out / SOURCES)


def combine(*, wheel: Path, sdist: Path, source: Path, version: str, out: Path) -> None:
    """Write a wheel with a source tree's Python code and the binaries of a release."""
    overlay_source(wheel, sdist, source, version, out)
