"""What a replay knows of the image that a stage starts from, which it never downloads."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from packaging.version import Version

from enginekiln.engines.engine import Engine
from enginekiln.fetch import image_packages
from enginekiln.fetch.origins import image as image_origin
from enginekiln.importer.dockerfiles.parsing import version_in
from enginekiln.importer.scripts.layouts import RUN_FOLDER
from enginekiln.lanes.specs import Spec
from enginekiln.oci.filesystem import Filesystem

UPSTREAMS_SITE = "/usr/local/lib/python3.12/dist-packages"
# Stands for a working folder that only the image knows.
UNKNOWN_FOLDER = f"{RUN_FOLDER}/working-folder"
_SITE = re.compile(r".*?/lib(64)?/python[\d.]*/(site|dist)-packages(?=/|$)")


class BaseImage(NamedTuple):
    site: str = UPSTREAMS_SITE  # Its site-packages folder.
    is_site_known: bool = False  # If not, the first step that names a site-packages decides.
    checkout: str = ""  # The folder that holds the engine's package, if that is not `site`.
    folder: str = UNKNOWN_FOLDER  # Its working folder.
    has_spec: bool = False  # Whether its engine is known to be SPEC.
    # Only an image that SPEC is taken from has these two.
    variables: Mapping[str, str] | None = None
    files: Filesystem | None = None

    def with_engine_in(self, folder: str) -> "BaseImage":
        """Return the same image, known to have the engine's package in this folder."""
        place = {"site": folder, "checkout": ""} if site_of(folder) else {"checkout": folder}
        return self._replace(is_site_known=True, **place)  # type: ignore[arg-type]

    def repository(self, engine: Engine) -> str:
        """Return the folder of the engine's git repository, or "" if the image has none."""
        top = posixpath.dirname(self.checkout) if self.checkout in engine.image_paths else ""
        return "" if self.files and not self.files.node(f"{top}/.git") else top


def site_of(path: str) -> str | None:
    """Return the site-packages folder that a path lies in, if any."""
    return found[0] if (found := _SITE.match(path)) else None


def names_spec(image: str, spec: Spec, engine: Engine) -> bool | None:
    """Say whether an image's tag names SPEC's release. Return None if it names no release."""
    named = version_in(image, engine.package)
    return (
        None if named is None else Version(named) == Version(Version(spec.release.version).public)
    )


def base_image(image: str, spec: Spec, engine: Engine, is_targets: bool) -> BaseImage:
    """Describe the image of a FROM. SPEC stands for it if the target stage starts from it too."""
    if is_targets and image_origin.is_in_an_image(spec.release.wheel):
        files, installed = image_origin.locate(spec.release.wheel)
        checkout = image_packages.install_record(files, installed).checkout
        return BaseImage(
            site=f"/{installed.site}",
            is_site_known=True,
            checkout=f"/{posixpath.dirname(checkout)}" if checkout else "",
            folder=(files.image.config.get("config") or {}).get("WorkingDir") or "/",
            has_spec=True,
            variables=files.image.variables,
            files=files,
        )
    if image == "scratch":
        return BaseImage(folder="/", variables={})
    base = BaseImage(has_spec=bool(names_spec(image, spec, engine)))
    for name, folder in engine.image_folders.items():
        if re.search(rf"(^|/){re.escape(name)}([:@]|$)", image):
            checkout = next(iter(engine.image_paths), "")
            return base._replace(is_site_known=True, checkout=checkout, folder=folder)
    return base
