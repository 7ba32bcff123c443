"""Opens the image to import, and refuses one whose engine is not the lane's release."""

import re
import shlex
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.engines import ENGINES
from enginekiln.fetch.image_packages import Installed, choice_of, chosen_package, installs_in_use
from enginekiln.fetch.origins.image import open_filesystem, split_choice
from enginekiln.fetch.pin import canonical_name
from enginekiln.importer.images.environment import Environment, Package
from enginekiln.importer.images.history import History, read_history
from enginekiln.lanes.lane import Lane
from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.image_sources import preferring_stores
from enginekiln.steps.image.settings import require_cpu
from enginekiln.wheels import manifest

_OTHER_DEVICE = re.compile(r"rocm|cpu|xpu|tpu|hpu|neuron|empty")


class BuiltImage(NamedTuple):
    """The image to import."""

    files: Filesystem
    environment: Environment
    history: History
    base: Filesystem  # Its files as they were in its base image.

    @property
    def engine(self) -> Package:
        return self.environment.packages[self.environment.engine.name]

    @property
    def removed_packages(self) -> set[str]:
        """The names of the base's packages that a step removed."""
        in_base = (
            name for site in self.environment.sites for name in _packages_in(self.base, site)
        )
        return set(in_base) - self.environment.packages.keys()

    def is_bases(self, path: str) -> bool:
        """Say whether a file, or its absence, is the same as in the base image."""
        now, before = self.files.file(path), self.base.file(path)
        return (now and now.item.sha256) == (before and before.item.sha256)

    def is_installed_by_a_step(self, package: Package) -> bool:
        info = package.installed.dist_info
        return not (self.is_bases(f"{info}/METADATA") and self.is_bases(f"{info}/RECORD"))


def open_built_image(source: str, lane: Lane, lanes_base: Environment | None) -> BuiltImage:
    """Open `IMAGE` or `IMAGE#PACKAGE`. `lanes_base` is the image that the lane is pinned to."""
    reference, choice = split_choice(source)
    if (found := preferring_stores(reference)) != reference:
        say(f"Taking {reference} from {found.partition(':')[0]}")
    files = open_filesystem(found, lane.cpu)
    require_cpu(files.image, lane.cpu)
    environment = Environment(files, _engine_in(files, choice, lane))
    engine = environment.engine
    _require_release(files, environment.packages[engine.name], lane)
    base_image = lanes_base.image.image if lanes_base else None
    history = read_history(files.image, _first_layer_with(files, engine), base_image)
    base = Filesystem(files.image._replace(layers=files.image.layers[: history.base_layers]))
    return BuiltImage(files, environment, history, base)


def is_built_from_source(engine: Package) -> bool:
    """Say whether the engine came from a checkout, or from a wheel that was made of one."""
    url = engine.record.direct_url
    return bool(
        engine.record.checkout or "vcs_info" in url or str(url.get("url")).startswith("file:")
    )


def _engine_in(files: Filesystem, choice: str, lane: Lane) -> Installed:
    name, own = files.image.name, lane.release.wheel.name
    if choice:
        return chosen_package(files, choice, ())
    names = sorted({own, *(name for name, engine in ENGINES.items() if engine.serves)})
    found = [install for each in names for install in installs_in_use(files, each)]
    if not found:
        raise InputError(
            f"the image {name} has no {' or '.join(names)} installed, so there is nothing to "
            f"import. Name an image that has {own}=={lane.release.version}. To build the lane on "
            f"this one, run `enginekiln image {lane.name} --base {shlex.quote(name)}`."
        )
    if len(found) > 1:
        choices = "".join(
            f"\n  oci:{name}#{choice_of(files, each)} for a lane of {each.name}=={each.version}"
            for each in found
        )
        raise InputError(f"the image {name} has {len(found)} engines. Import one of them:{choices}")
    return found[0]


def _require_release(files: Filesystem, engine: Package, lane: Lane) -> None:
    name, installed = files.image.name, engine.installed
    if files.is_file(f"{installed.dist_info}/{manifest.FILE}"):
        raise InputError(
            f"enginekiln built the engine in {name}. Keep the lane that it was built from, and "
            "import only what was added to it, as a Dockerfile or a diff."
        )
    if installed.name == lane.release.wheel.name and _fits(engine, lane):
        return
    version = _parsed(installed.version)
    release = version and _release_of(version, is_built_from_source(engine))
    spec = f"{installed.name}=={release}" if release else f"oci:{name}#{installed.name}"
    index = " --index URL" if version and version.local and release == str(version) else ""
    raise InputError(
        f"the image {name} has {installed.name} {installed.version}, and the lane {lane.name} has "
        f"{lane.release}. Make a lane that fits with `enginekiln pin NAME {shlex.quote(spec)}"
        f"{index}`, and import the image into that. You can upgrade it afterwards."
    )


def _fits(engine: Package, lane: Lane) -> bool:
    theirs, ours = _parsed(engine.version), Version(lane.release.wheel.version)
    if not theirs or (theirs == ours and not lane.release.source):
        return bool(theirs)
    if not is_built_from_source(engine) or _OTHER_DEVICE.search(theirs.local or ""):
        return False
    # A checkout's version counts from its last tag: after v1.2.3 it is 1.2.4.dev0.
    *same, last = ours.release
    follows = theirs.is_devrelease and theirs.release == (*same, last + 1)
    # A clone with no tags has a version like 0.1.dev1, but a fork's lane names the commit.
    commit = re.search(r"\bg([0-9a-f]{7})", theirs.local or "")
    return (
        theirs.public == ours.public
        or follows
        or bool(commit and commit[0] in lane.release.version)
    )


def _release_of(version: Version, is_from_source: bool) -> str | None:
    """Return the release that a version is, or that its checkout started from, if that shows."""
    if not is_from_source or _OTHER_DEVICE.search(version.local or ""):
        return None if version.is_devrelease else str(version)
    if not version.is_devrelease:
        return version.public
    *same, last = version.release
    return ".".join(map(str, (*same, last - 1))) if last and any(same) else None


def _parsed(version: str) -> Version | None:
    try:
        return Version(version)
    except InvalidVersion:
        return None


def _first_layer_with(files: Filesystem, engine: Installed) -> int:
    """Return the layer that first installs any version of the engine in its site folder."""
    for number, stage in enumerate(Filesystem.after_each_layer(files.image)):
        if engine.name in _packages_in(stage, engine.site):
            return number
    return 0


def _packages_in(files: Filesystem, site: str) -> set[str]:
    infos = (name for name in files.names_in(site) if name.endswith(".dist-info"))
    return {canonical_name(name.partition("-")[0]) for name in infos}
