"""The steps that turn a release's downloads into the source tree that patches apply to."""

from collections.abc import Sequence
from pathlib import Path

from enginekiln.engines.sdist import index_sdist
from enginekiln.lanes.source_overlay import SOURCES, overlay_source


def index(
    *,
    sdist: Path,
    externals: Sequence[Path] = (),
    names: Sequence[str] = (),
    folders: Sequence[str] = (),
    out: Path,
) -> None:
    """Repack an sdist as a zip file, from which single files can be read quickly.

    The `externals` are other repositories, which become the folders `names`. `folders` are those
    of the package, if it is one part of a repository.
    """
    index_sdist(sdist, out / SOURCES, dict(zip(names, externals, strict=True)), folders)


def combine(
    *,
    wheel: Path,
    sdist: Path,
    source: Path,
    version: str,
    externals: Sequence[Path] = (),
    names: Sequence[str] = (),
    out: Path,
) -> None:
    """Write a wheel with a source tree's Python code and the binaries of a release."""
    overlay_source(wheel, sdist, source, version, out, dict(zip(names, externals, strict=True)))
