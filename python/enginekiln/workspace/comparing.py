"""Compares two wheels, lanes or installs by their patches, files, packages and GPU code."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement

from enginekiln.base.derived import sha256_of
from enginekiln.engines import ENGINES
from enginekiln.fetch.origins import install
from enginekiln.fetch.pin import canonical_name
from enginekiln.gpu.arch import gpu_code
from enginekiln.gpu.elf import is_library
from enginekiln.lanes.releases import open_release
from enginekiln.pipeline.selection import Series
from enginekiln.steps.assembly import read_manifest
from enginekiln.steps.overlay import make_overlay
from enginekiln.steps.plan import make_plan
from enginekiln.wheels import manifest
from enginekiln.wheels.manifest import Manifest

_MAX_LINES = 40


class Side(NamedTuple):
    """One of the two things that are compared."""

    name: str
    version: str
    patches: dict[str, str]  # Hashes by name, in order. A companion's patch is `package/name`.
    files: dict[str, str]  # Hashes by path. A file that a patch deletes has "".
    built: Manifest | None
    read: Callable[[str], bytes | bytearray]
    requirements: dict[str, str]
    runtime: dict[str, str] | None  # The other packages' versions. A bare wheel has no runtime.

    @property
    def unpruned_files(self) -> dict[str, str]:
        """The files' hashes as they were before pruning, and before the GPU check was added."""
        originals = {
            file.path: file.upstream_sha256
            for file in (self.built.changed_files if self.built else ())
            if file.origin in ("pruned", "guard") and self.files.get(file.path) == file.sha256
        }
        return {path: digest for path, digest in {**self.files, **originals}.items() if digest}


class Difference(NamedTuple):
    """One patch, file or package whose value differs between the two sides."""

    name: str
    a: object  # None where that side has no such thing.
    b: object


class Comparison(NamedTuple):
    a: str
    b: str
    patches: list[Difference]
    reordered: bool
    files: list[Difference]
    packages: list[Difference]
    gpu_code: list[Difference]  # The count of GPU images, for each library and target.

    def fields(self) -> dict[str, object]:
        return {
            key: [item._asdict() for item in value] if isinstance(value, list) else value
            for key, value in self._asdict().items()
        }

    def __str__(self) -> str:
        def with_sign(item: Difference) -> str:
            return f"{'+' if item.a is None else '-' if item.b is None else '~'} {item.name}"

        def with_values(item: Difference) -> str:
            values = (str(value) for value in (item.a, item.b) if value is not None)
            return f"{with_sign(item)}: {' -> '.join(values)}"

        sections = {
            "Patches": [*map(with_sign, self.patches), *["~ their order"] * self.reordered],
            "Files": list(map(with_sign, self.files)),
            "Packages": list(map(with_values, self.packages)),
            "GPU code, in images": list(map(with_values, self.gpu_code)),
        }
        lines = [f"- {self.a}", f"+ {self.b}"]
        for title, items in sections.items():
            lines += [f"{title}:{'' if items else ' the same'}"]
            lines += [f"  {line}" for line in items[:_MAX_LINES]]
            if len(items) > _MAX_LINES:
                lines += [f"  and {len(items) - _MAX_LINES} more; see --json"]
        return "\n".join(lines)


def _requirements(lines: Iterable[str], changed: Mapping[str, list[str]]) -> dict[str, str]:
    """Group a wheel's requirements by package, with those that patches change and no extras."""
    by_name: dict[str, list[str]] = {}
    for need in map(Requirement, lines):
        if "extra" not in str(need.marker):
            by_name.setdefault(canonical_name(need.name), []).append(str(need))
    return {name: "; ".join(texts) for name, texts in {**by_name, **changed}.items() if texts}


def _patches(built: Manifest | None, prefix: str = "") -> dict[str, str]:
    return {prefix + patch.name: patch.sha256 for patch in (built.patches if built else ())}


def side_of_series(all_series: list[Series], stack: ExitStack) -> Side:
    """Describe a lane or a base with its patches applied. `stack` keeps its files open."""
    main, *companions = all_series
    spec, patches = main.spec, main.patches
    tree = stack.enter_context(open_release(spec.release))
    wheel, lane = tree.wheel, spec.lane if spec.is_whole_lane else None
    overlay = make_overlay(make_plan(tree, patches, spec.target), spec.packages)
    files = {name: wheel.row(name).sha256 for name in wheel.names if ".dist-info/" not in name}
    files |= {name: file.row.sha256 if file else "" for name, file in overlay.files.items()}
    built = read_manifest(wheel)
    applied = _patches(built) | {patch.name: patch.sha256 for patch in patches}
    applied |= {f"{s.package}/{p.name}": p.sha256 for s in companions for p in s.patches}
    listed = wheel.header_values("METADATA", "Requires-Dist")
    needs = _requirements(listed, overlay.requirements or {})
    runtime = {pin.name: pin.version for pin in lane.runtime} if lane else None
    name, version = tree.engine.name, wheel.name.version
    return Side(name, version, applied, files, built, wheel.read, needs, runtime)


def side_of_install(place: str) -> Side:
    """Describe the engine that is installed in the environment at `place`."""

    def built(package: metadata.Distribution) -> Manifest | None:
        text = package.read_text(manifest.FILE)
        return Manifest.parse(text.encode(), f"the manifest of {package.name}") if text else None

    location, main = install.chosen_package(place, list(ENGINES))
    environment, _, name = location.rpartition("#")
    paths = {n: path for n, path in install.files_of(main).items() if ".dist-info/" not in n}
    applied, runtime = _patches(built(main)), {}
    for other, package in sorted(install.installed_in(environment).items()):
        if other != name:
            described = built(package)
            runtime[other] = described.upstream_version if described else package.version
            applied |= _patches(described, f"{other}/")
    files = {path: sha256_of(file) for path, file in paths.items()}
    needs, read = _requirements(main.requires or (), {}), lambda path: paths[path].read_bytes()
    return Side(name, main.version, applied, files, built(main), read, needs, runtime)


def _differences(a: Mapping[str, object], b: Mapping[str, object]) -> list[Difference]:
    return [Difference(n, a.get(n), b.get(n)) for n in {**a, **b} if a.get(n) != b.get(n)]


def _images(library: str, side: Side) -> dict[str, list[bytes]]:
    """Hash the GPU images in one of a side's libraries, by their target."""
    data, found = side.read(library) if side.files.get(library) else b"", dict[str, list[bytes]]()
    for container in gpu_code(data, library):
        for image in container.images:
            digest = hashlib.sha256(data[image.span.start : image.span.stop]).digest()
            found.setdefault(str(image), []).append(digest)
    return {target: sorted(digests) for target, digests in found.items()}


def _gpu_code(a: Side, b: Side) -> Iterator[Difference]:
    for library in sorted(c.name for c in _differences(a.files, b.files) if is_library(c.name)):
        first, second = map(partial(_images, library), (a, b))
        for target in sorted(item.name for item in _differences(first, second)):
            counts = (len(side.get(target, ())) or None for side in (first, second))
            yield Difference(f"{library} {target}", *counts)


def compare(a: Side, b: Side) -> Comparison:
    """Compare two sides. If one has no runtime, leave companions out and compare requirements."""
    runtimes = (a.runtime, b.runtime) if a.runtime is not None and b.runtime is not None else None
    first, second = (
        {n: h for n, h in s.patches.items() if runtimes or "/" not in n} for s in (a, b)
    )
    return Comparison(
        f"{a.name} {a.version}",
        f"{b.name} {b.version}",
        _differences(first, second),
        [name for name in first if name in second] != [name for name in second if name in first],
        sorted(_differences(a.unpruned_files, b.unpruned_files)),
        sorted(_differences(*(runtimes or (a.requirements, b.requirements)))),
        list(_gpu_code(a, b)),
    )
