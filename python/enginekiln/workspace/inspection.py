"""Describes any wheel: its patches, and which of its GPU code serves an architecture."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from enginekiln.gpu.arch import Arch, format_archs, gpu_code
from enginekiln.gpu.backend import Container
from enginekiln.gpu.elf import is_library
from enginekiln.steps.assembly import read_manifest
from enginekiln.wheels.manifest import Manifest
from enginekiln.wheels.wheel import Wheel


class Library(NamedTuple):
    """The GPU code in one shared library of a wheel."""

    path: str
    origin: str  # "upstream", or how enginekiln changed the file.
    containers: int  # Fatbin containers. Each comes from one source file.
    images: dict[str, int]  # How many GPU images it has for each target.
    # How many containers serve the architecture by "native" code, by "ptx", or by "none".
    served: dict[str, int] | None


class Inspection(NamedTuple):
    name: str
    version: str
    arch: Arch | None
    manifest: Manifest | None
    libraries: list[Library]

    def fields(self) -> dict[str, object]:
        return {
            "name": self.name,
            "version": self.version,
            "arch": self.arch and str(self.arch),
            "patches": [p._asdict() for p in self.manifest.patches] if self.manifest else [],
            "manifest": self.manifest and self.manifest.fields(),
            "libraries": [library._asdict() for library in self.libraries],
        }

    def __str__(self) -> str:
        lines = [f"{self.name} {self.version}"]
        if self.manifest:
            lines += [f"Built for {format_archs(self.manifest.archs)} from:"]
            lines += [f"  {item.file}  sha256:{item.sha256}" for item in self.manifest.upstream]
            lines += ["Patches:" if self.manifest.patches else "Patches: none"]
            for patch in self.manifest.patches:
                lines += [f"  {patch.name}: {patch.subject}", *(f"    {f}" for f in patch.files)]
            for rebuilt in self.manifest.rebuilt or ():
                cutlass = f" (with CUTLASS {rebuilt.cutlass})" * bool(rebuilt.cutlass)
                listed = rebuilt.sources if rebuilt.way == "joined" else []
                lines += [f"{rebuilt}{cutlass}", *(f"    {source}" for source in listed)]
            for name, version in (self.manifest.packages or {}).items():
                lines += [f"Its lane has {f'{name} {version}' if version else f'no {name}'}."]
        else:
            lines += ["It has no enginekiln manifest, so it lists no patches."]
        if not self.libraries:
            return "\n".join([*lines, "GPU code: none"])
        lines += [f"GPU code for {self.arch}, in source files:" if self.arch else "GPU code:"]
        for library in self.libraries:
            lines += [f"  {library.path} ({library.origin})"]
            if served := library.served:
                lines += ["    {native} native, {ptx} through PTX, {none} without".format(**served)]
            images = ", ".join(f"{count} {target}" for target, count in library.images.items())
            lines += [f"    images: {images or 'none'}"]
        return "\n".join(lines)


def inspect_wheel(path: Path, arch: Arch | None) -> Inspection:
    """Read a wheel's manifest and GPU code. `arch` defaults to the one that it was built for."""
    with Wheel(path) as wheel:
        return _inspect(wheel, arch)


def _inspect(wheel: Wheel, arch: Arch | None) -> Inspection:
    manifest = read_manifest(wheel)
    arch = arch or (manifest.archs[0] if manifest and len(manifest.archs) == 1 else None)
    origins = {file.path: file.origin for file in manifest.changed_files} if manifest else {}
    libraries = []
    for name in filter(is_library, wheel.names):
        found = gpu_code(wheel.read(name), name)
        if found or origins.get(name) == "compiled":
            all_images = (image for container in found for image in container.images)
            ordered = sorted(all_images, key=lambda i: (i.is_native, i.arch, str(i)))
            images = dict(Counter(map(str, ordered)))
            served = count_served(found, arch) if arch else None
            origin = origins.get(name, "upstream")
            libraries.append(Library(name, origin, len(found), images, served))
    name, version = ("".join(wheel.header_values("METADATA", k)[:1]) for k in ("Name", "Version"))
    return Inspection(name, version, arch, manifest, libraries)


def count_served(containers: list[Container], arch: Arch) -> dict[str, int]:
    """Count the containers that run on `arch` natively, through PTX, or not at all."""
    counts = {"native": 0, "ptx": 0, "none": 0}
    for container in containers:
        images = container.serving(arch)
        counts["none" if not images else "native" if images[0].is_native else "ptx"] += 1
    return counts
