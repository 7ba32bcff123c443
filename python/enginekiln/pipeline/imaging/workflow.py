"""Chooses between the two kinds of image, and writes the layout."""

from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import UsageError
from enginekiln.engines import ENGINES
from enginekiln.fetch.image_packages import packages_in
from enginekiln.fetch.origins.image import is_in_an_image, open_filesystem
from enginekiln.gpu.arch import Archs
from enginekiln.oci import blobs
from enginekiln.pipeline.imaging import patched, whole
from enginekiln.pipeline.selection import Series
from enginekiln.steps.image import layout
from enginekiln.steps.image.settings import require_cpu


def build_image(
    all_series: list[Series], archs: Archs, base: str | None, out: Path
) -> tuple[str, str]:
    """Gives its digest, and its name in Docker."""
    layout.require_replaceable(out)
    spec = all_series[0].spec
    wheel, choice = spec.release.wheel, ""
    if is_in_an_image(wheel) and not base:
        base, _, choice = str(wheel.location).rpartition("#")
    image = open_filesystem(base.removeprefix("oci:"), spec.target.cpu) if base else None
    if image:
        require_cpu(image.image, spec.target.cpu)
        if out.exists() and Path(image.image.name).resolve() == out.resolve():
            raise UsageError(f"{out} is the base. Give -o another folder.")
        servers = {name for name, engine in ENGINES.items() if engine.serves}
        if not choice and (found := servers & {package.name for package in packages_in(image)}):
            choice = wheel.name if wheel.name in found else min(found)
    with atomic.scratch_beside(blobs.cache_path("changes")) as scratch:
        if image and choice:
            engine = patched.engine_in(image, spec, choice)
            contents = patched.contents_for(all_series, archs, image, engine, scratch)
        else:
            contents = whole.contents_for(all_series, archs, image, scratch)
        return layout.write_layout(contents, out), contents.tag
