"""What differs between two wheels, lanes or installs."""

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

_SHOWN = 40


class Side(NamedTuple):
    name: str
    version: str
    patches: dict[str, str]  # Each one's hash, in order. A companion's are `package/name`.
    files: dict[str, str]
    built: Manifest | None
    read: Callable[[str], bytes | bytearray]
    requirements: dict[str, str]
    runtime: dict[str, str] | None  # A wheel has none.

    @property
    def sources(self) -> dict[str, str]:
        """The files as they were before pruning and the check at import."""
        ours = {
            file.path: file.upstream_sha256
            for file in (self.built.changed_files if self.built else ())
            if file.origin in ("pruned", "guard") and self.files.get(file.path) == file.sha256
        }
        return {path: digest for path, digest in {**self.files, **ours}.items() if digest}


class Change(NamedTuple):
    name: str
    a: object  # None where that side has no such thing.
    b: object


class Difference(NamedTuple):
    a: str
    b: str
    patches: list[Change]
    reordered: bool
    files: list[Change]
    packages: list[Change]
    gpu_code: list[Change]  # How many images each side has of a library's target.

    def fields(self) -> dict[str, object]:
        return {
            key: [change._asdict() for change in value] if isinstance(value, list) else value
            for key, value in self._asdict().items()
        }

    def __str__(self) -> str:
        def marked(change: Change) -> str:
            return f"{'+' if change.a is None else '-' if change.b is None else '~'} {change.name}"

        def valued(change: Change) -> str:
            values = (str(value) for value in change[1:] if value is not None)
            return f"{marked(change)}: {' -> '.join(values)}"

        parts = {
            "Patches": [*map(marked, self.patches), *["~ their order"] * self.reordered],
            "Files": list(map(marked, self.files)),
            "Packages": list(map(valued, self.packages)),
            "GPU code, in images": list(map(valued, self.gpu_code)),
        }
        lines = [f"- {self.a}", f"+ {self.b}"]
        for title, items in parts.items():
            more = [f"and {len(items) - _SHOWN} more; see --json"] if len(items) > _SHOWN else []
            lines += [f"{title}:{'' if items else ' the same'}"]
            lines += [f"  {item}" for item in [*items[:_SHOWN], *more]]
        return "\n".join(lines)


def _requirements(lines: Iterable[str], changed: Mapping[str, list[str]]) -> dict[str, str]:
    by_name: dict[str, list[str]] = {}
    for need in map(Requirement, lines):
        if "extra" not in str(need.marker):
            by_name.setdefault(canonical_name(need.name), []).append(str(need))
    return {name: "; ".join(texts) for name, texts in {**by_name, **changed}.items() if texts}


def _patches(built: Manifest | None, prefix: str = "") -> dict[str, str]:
    return {prefix + patch.name: patch.sha256 for patch in (built.patches if built else ())}


def side_of_series(all_series: list[Series], stack: ExitStack) -> Side:
    """A lane or a base, as its plan leaves it. `stack` keeps its files open."""
    (spec, patches, _), *companions = all_series
    tree = stack.enter_context(open_release(spec.release))
    wheel, lane = tree.wheel, spec.lane if spec.is_whole_lane else None
    overlay = make_overlay(make_plan(tree, patches, spec.target), spec.packages)
    files = {name: wheel.row(name).sha256 for name in wheel.names if ".dist-info/" not in name}
    files |= {name: file.row.sha256 if file else "" for name, file in overlay.files.items()}
    built = read_manifest(wheel)
    applied = _patches(built) | {patch.name: patch.sha256 for patch in patches}
    applied |= {f"{s.package}/{p.name}": p.sha256 for s in companions for p in s.patches}
    needs = _requirements(wheel.header_values("METADATA", "Requires-Dist"), overlay.requirements)
    runtime = {pin.name: pin.version for pin in lane.runtime} if lane else None
    return Side(
        tree.engine.name, wheel.name.version, applied, files, built, wheel.read, needs, runtime
    )


def side_of_install(place: str) -> Side:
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


def _changes(a: Mapping[str, object], b: Mapping[str, object]) -> list[Change]:
    return [Change(n, a.get(n), b.get(n)) for n in {**a, **b} if a.get(n) != b.get(n)]


def _images(library: str, side: Side) -> dict[str, list[bytes]]:
    data, found = side.read(library) if side.files.get(library) else b"", dict[str, list[bytes]]()
    for container in gpu_code(data, library):
        for image in container.images:
            digest = hashlib.sha256(data[image.span.start : image.span.stop]).digest()
            found.setdefault(str(image), []).append(digest)
    return {target: sorted(digests) for target, digests in found.items()}


def _gpu_code(a: Side, b: Side) -> Iterator[Change]:
    for library in sorted(c.name for c in _changes(a.files, b.files) if is_library(c.name)):
        first, second = map(partial(_images, library), (a, b))
        for target in sorted(change.name for change in _changes(first, second)):
            counts = (len(side.get(target, ())) or None for side in (first, second))
            yield Change(f"{library} {target}", *counts)


def compare(a: Side, b: Side) -> Difference:
    """Against a wheel, which has no runtime, only its own patches and requirements count."""
    runtimes = (a.runtime, b.runtime) if a.runtime is not None and b.runtime is not None else None
    first, second = (
        {n: h for n, h in s.patches.items() if runtimes or "/" not in n} for s in (a, b)
    )
    return Difference(
        f"{a.name} {a.version}",
        f"{b.name} {b.version}",
        _changes(first, second),
        [name for name in first if name in second] != [name for name in second if name in first],
        sorted(_changes(a.sources, b.sources)),
        sorted(_changes(*(runtimes or (a.requirements, b.requirements)))),
        list(_gpu_code(a, b)),
    )
