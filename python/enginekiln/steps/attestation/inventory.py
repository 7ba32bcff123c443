"""Collects the facts about a build's packages that the SBOM and the provenance both state.

A pin's location is left out, because it may be a private URL or path.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from enginekiln.base.derived import sha256_of
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.gpu.arch import Archs, format_archs
from enginekiln.lanes.target import Target
from enginekiln.steps.assembly import read_manifest
from enginekiln.steps.attestation.cpes import cpe_of
from enginekiln.wheels.licenses import Licenses, licenses_of
from enginekiln.wheels.manifest import AppliedPatch, Upstream
from enginekiln.wheels.wheel import Wheel


class Package(NamedTuple):
    """A package, a source archive (with no version or purl) or an image (with no file)."""

    name: str
    version: str
    purl: str  # Its package URL, such as pkg:pypi/vllm@0.30.0.
    file: str
    sha256: str
    licenses: Licenses = ()
    cpe: str = ""
    # The other fields are set only for wheels that we built.
    is_built: bool = False
    ancestors: tuple["Package", ...] = ()
    patches: tuple[AppliedPatch, ...] = ()
    archs: Archs = ()
    needs: frozenset[str] = frozenset()  # The packages that it requires on every machine.


class Inventory(NamedTuple):
    """Everything that the two documents say about one build."""

    name: str
    kind: str
    subjects: Mapping[str, str]
    target: Target
    packages: list[Package]
    base: Package | None

    @property
    def machine(self) -> dict[str, str]:
        """The CPU, Python, CUDA and GPU architectures that the build is for.

        The architectures come from the built wheels, because a lane's target lists all of them.
        """
        archs = tuple(sorted({arch for package in self.packages for arch in package.archs}))
        facts = {key: getattr(self.target, key) for key in ("cpu", "python", "cuda")}
        facts["arch"] = format_archs(archs)
        return {key: value for key, value in facts.items() if value}


def _purl(kind: str, name: str, version: str, **qualifiers: str) -> str:
    query = "&".join(f"{key}={quote(value, '')}" for key, value in sorted(qualifiers.items()))
    return f"pkg:{kind}/{quote(name, '')}@{quote(version, ':')}?{query}".removesuffix("?")


def _pinned(pin: Pin) -> Package:
    if pin.subdir:
        extension = "conda" if pin.file.endswith(".conda") else "tar.bz2"
        build = pin.file.removesuffix(f".{extension}").rpartition("-")[2]
        channel = {"channel": "conda-forge", "subdir": pin.subdir}
        purl = _purl("conda", pin.name, pin.version, build=build, type=extension, **channel)
        return Package(pin.name, pin.version, purl, pin.file, pin.sha256, cpe=cpe_of(pin))
    # Advisories name the release, and some scanners take `0.30.0+sm120` for a later one.
    purl = _purl("pypi", pin.name, pin.version.lower().partition("+")[0])
    return Package(pin.name, pin.version, purl, pin.file, pin.sha256)


def _upstream(upstream: Upstream) -> Package:
    if upstream.file.endswith(".whl"):
        return _pinned(Pin.of_wheel(upstream.file)._replace(sha256=upstream.sha256))
    return Package(upstream.file, "", "", upstream.file, upstream.sha256)


def _built(path: Path, sha256: str, replaced: Pin | None) -> Package:
    """Describe a wheel that we built. `replaced` is the pin whose place it takes."""
    with Wheel(path) as wheel:
        manifest = read_manifest(wheel)
        needs, licenses = wheel.header_values("METADATA", "Requires-Dist"), licenses_of(wheel)
    names = (re.split(r"[^\w.-]", need)[0] for need in needs if ";" not in need)
    package = _upstream(Upstream(path.name, sha256))._replace(
        is_built=True,
        ancestors=(_pinned(replaced),) if replaced else (),
        needs=frozenset(map(canonical_name, names)),
        licenses=licenses,
    )
    if not manifest:
        return package
    ancestors, patches = tuple(map(_upstream, manifest.upstream)), tuple(manifest.patches)
    return package._replace(ancestors=ancestors, patches=patches, archs=manifest.archs)


def packages_of(
    pins: Sequence[Pin],
    built: Sequence[Path],
    hashes: Mapping[str, str],
    licenses: Mapping[str, Licenses],
) -> list[Package]:
    """Describe the pinned and the built packages, sorted by purl."""

    def unchanged(pin: Pin) -> Package:
        return _pinned(pin)._replace(licenses=licenses.get(pin.file, ()))

    wheels = {pin.name: pin for pin in pins if not pin.subdir}
    packages = [unchanged(pin) for pin in set(pins) if pin.subdir]
    # If two wheels have one name, the last one wins, as it does in a wheelhouse.
    for name, path in {Pin.of_wheel(path.name).name: path for path in built}.items():
        sha256 = hashes.get(path.name) or sha256_of(path)
        packages.append(_built(path, sha256, wheels.pop(name, None)))
    return sorted([*packages, *map(unchanged, wheels.values())], key=lambda package: package.purl)


def base_image(reference: str, sha256: str) -> Package:
    """Describe a base image by the last part of its name, which hides its registry or folder."""
    last = reference.rstrip("/").rpartition("/")[2].partition("@")[0]
    name, digest = last.partition(":")[0].strip(".").lower() or "base", f"sha256:{sha256}"
    return Package(name, digest, _purl("oci", name, digest), "", sha256)
