"""Repacks a package that is installed in a container image as a wheel, so that it can be pinned."""

import json
from functools import cache, partial
from importlib import metadata
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import cached
from enginekiln.fetch import image_packages, store
from enginekiln.fetch.image_packages import Installed
from enginekiln.fetch.origins import install
from enginekiln.fetch.origins.origin import Download, Origin, PackageQuery
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.toolchains import find_program
from enginekiln.oci import blobs
from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.image import open_image

ON_DISK = "oci-file"
_CPUS = ("x86_64", "aarch64")


@cache
def open_filesystem(reference: str, cpu: str) -> Filesystem:
    """Open an image by its path or its name in a registry, and return its merged files."""
    return Filesystem(open_image(reference, cpu, find_program))


def is_in_an_image(pin: Pin) -> bool:
    return pin.origin in (ORIGIN.name, ON_DISK)


def locate(pin: Pin) -> tuple[Filesystem, Installed]:
    """Open the image that a pin names, and find the pinned package in it."""
    reference, _, choice = str(pin.location).rpartition("#")
    # The wheel's name gives the CPU. A package with no binaries is the same for every CPU.
    cpu = next((cpu for cpu in _CPUS if cpu in pin.file), _CPUS[0])
    files = open_filesystem(reference, cpu)
    return files, image_packages.chosen_package(files, choice, ())


def pin_in(files: Filesystem, installed: Installed) -> Pin:
    """Repack an installed package into the download store, and return its pin."""
    package = image_packages.distribution(files, installed)
    named = Pin.of_wheel(install.wheel_name(package))
    key = image_packages.cache_key(files, installed)

    def hash_copy(path: Path) -> None:
        path.write_text(json.dumps(store.add(partial(_repack, files, installed))))

    return named._replace(
        sha256=json.loads(cached(blobs.cache_path(f"wheel-{key}.json"), hash_copy).read_bytes()),
        origin=ON_DISK if files.image.is_local else ORIGIN.name,
        location=f"{files.image.name}#{image_packages.choice_of(files, installed)}",
    )


def _repack(files: Filesystem, installed: Installed, path: Path) -> None:
    paths = image_packages.paths_of(files, installed)
    with atomic.scratch_beside(blobs.cache_path("files")) as root:
        files.extract((path for path in paths if "/__pycache__/" not in path), root)
        package = metadata.PathDistribution(root / installed.dist_info)
        checkout = image_packages.install_record(files, installed).checkout
        install.repack(install.files_of(package, [root / checkout] if checkout else []), path)


def split_choice(place: str) -> tuple[str, str]:
    """Split `IMAGE#NAME` into the image and the choice of a package, which may be empty."""
    reference, separator, choice = place.rpartition("#")
    return (reference, choice) if separator and not Path(place).exists() else (place, "")


def _identify(place: str, query: PackageQuery) -> Pin:
    """Pin the package that `IMAGE` or `IMAGE#NAME` names."""
    reference, choice = split_choice(place)
    files = open_filesystem(reference, query.cpu)
    return pin_in(files, image_packages.chosen_package(files, choice, query.engines))


def _neighbours(pin: Pin) -> dict[str, str]:
    """Return the version of each package that the same Python sees."""
    files, own = locate(pin)
    return {
        name: each.version for name, each in image_packages.packages_at(files, own.site).items()
    }


ORIGIN = Origin(
    "oci",
    "whether that image has changed since; if so, pin it again",
    lambda pin, _: [Download(str(pin.location), lambda out: _repack(*locate(pin), out))],
    spec=r"oci:(.+)",
    identify=_identify,
    neighbours=_neighbours,
)
