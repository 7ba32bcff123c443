"""Audits a built wheel: its names, RECORD, GPU code, library dependencies and manifest."""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.engines import engine_of, guard
from enginekiln.gpu import manylinux
from enginekiln.gpu.arch import Archs, backend_of, format_archs, gpu_code
from enginekiln.gpu.backend import Container
from enginekiln.gpu.elf import is_library
from enginekiln.lanes.target import Target
from enginekiln.steps.assembly import read_manifest
from enginekiln.wheels.manifest import Manifest
from enginekiln.wheels.wheel import Row, Wheel


def audit(path: Path, parent: Wheel, target: Target) -> None:
    """Check the wheel at `path` against the one that it was made from, and raise on any fault.

    A parent with a manifest has passed its own audit, so members copied from it are compared
    in compressed form. That keeps a patch edit from unpacking a gigabyte.
    """
    with Wheel(path) as wheel:
        findings = ["it has no manifest"]
        if described := read_manifest(wheel):
            findings = [
                *_naming(wheel, described, target.archs),
                *_guard(wheel, described),
                *_members(wheel, parent, described, target),
                *_accounting(wheel, parent, described),
            ]
    if findings:
        listed = "".join(f"\n  {finding}" for finding in findings[:20])
        raise InputError(f"{path.name} fails its audit, so do not install it:{listed}")


def _naming(wheel: Wheel, described: Manifest, archs: Archs) -> Iterator[str]:
    """Check that the file name, the metadata and the manifest agree."""
    name = wheel.name
    for what, found, expected in (
        ("the manifest's architecture", format_archs(described.archs), format_archs(archs)),
        ("the file name's version", name.version, described.version),
        ("the dist-info folder", wheel.dist_info, name.dist_info),
        ("METADATA's version", wheel.header_values("METADATA", "Version"), [name.version]),
        ("WHEEL's tag list", sorted(wheel.header_values("WHEEL", "Tag")), name.tags),
    ):
        if found != expected:
            yield f"{what} is {found}, not {expected}"


def _guard(wheel: Wheel, described: Manifest) -> Iterator[str]:
    """Check that importing the package runs the GPU check for its architectures."""
    if not (engine := engine_of(wheel)).is_pruned:
        return
    init, module = guard.init_path(engine), guard.module_path(engine)
    if init not in wheel or guard.IMPORT not in wheel.read(init).splitlines():
        yield f"{init} does not import the GPU check"
    if module not in wheel or wheel.read(module) != guard.module_source(engine, described.archs):
        yield f"{module} is not the GPU check for {format_archs(described.archs)}"


def _members(wheel: Wheel, parent: Wheel, described: Manifest, target: Target) -> Iterator[str]:
    """Check each file against RECORD, and each library's GPU code."""
    audited = read_manifest(parent)
    trusted = parent.record if audited and audited.archs == described.archs else {}
    is_pruned = engine_of(wheel).is_pruned
    compiled = {file.path for file in described.changed_files if file.origin == "compiled"}
    originals = [file.path for file in described.changed_files if file.origin == "kept"]
    for name in sorted(wheel.record.keys() ^ set(wheel.names)):
        yield f"{name} is {'missing from RECORD' if name in wheel else 'in RECORD only'}"
    for name in wheel.names:
        row = wheel.record.get(name)
        if row is None or name == f"{wheel.dist_info}/RECORD":
            continue
        if trusted.get(name) == row and wheel.member(name).is_copy_of(parent.member(name)):
            continue
        actual, found = _read(wheel, name, is_pruned and is_library(name))
        if actual != row:
            yield f"{name} does not match its RECORD row"
        if name in compiled:
            yield from compiled_findings(name, wheel.read(name), target, originals)
        elif is_pruned and is_library(name):
            yield from _gpu_code(name, found, parent, described.archs)


def compiled_findings(
    name: str, data: bytes | bytearray, target: Target, originals: Iterable[str] = ()
) -> Iterator[str]:
    """Check a library that we compiled. It may load `originals`, upstream's libraries beside it."""
    assert target.toolchain
    provided = target.backend.runtime_libraries(target.toolchain.cuda)
    provided |= {f"$ORIGIN/{posixpath.basename(path)}" for path in originals}
    yield from (f"{name} {finding}" for finding in foreign_needs(data, target, provided))
    yield from _gpu_code(name, gpu_code(data, name), None, target.archs)


def foreign_needs(data: bytes | bytearray, target: Target, provided: set[str]) -> Iterator[str]:
    """Report what a library needs beyond manylinux, torch and the `provided` libraries."""
    assert target.toolchain
    provided = {"libtorch.so", target.toolchain.loader, *provided}
    return manylinux.findings(data, target.toolchain.manylinux, target.cpu, provided)


def _read(wheel: Wheel, name: str, has_code: bool) -> tuple[Row, list[Container]]:
    """Return a file's hash and GPU code, but not its data, so that two are never held at once."""
    data = wheel.read(name)
    return Row.of(data), gpu_code(data, name) if has_code else []


def _gpu_code(
    name: str, found: list[Container], parent: Wheel | None, archs: Archs
) -> Iterator[str]:
    """Check that a library has lost no code that `archs` need and, if pruned, has no other."""
    foreign = {str(i) for c in found for i in c.images if not any(map(i.runs_on, archs))}
    if foreign and backend_of(archs).changes_libraries:
        listed = " ".join(sorted(foreign))
        yield f"{name} holds code that {format_archs(archs)} cannot run: {listed}"
    before = gpu_code(parent.read(name), name) if parent and name in parent else []
    for arch in archs:
        served = {c.offset for c in found if c.serving(arch)}
        for container in before:
            if container.serving(arch) and container.offset not in served:
                yield f"{name} lost the last image for {arch} at offset {container.offset:#x}"


def _accounting(wheel: Wheel, parent: Wheel, described: Manifest) -> Iterator[str]:
    """Check that the manifest lists exactly the files that changed."""
    listed = {file.path: file.sha256 for file in described.changed_files}
    for name, sha256 in listed.items():
        if (wheel.row(name).sha256 if name in wheel else None) != sha256:
            yield f"{name} does not match the manifest"
    renamed = tuple(w.dist_info.removesuffix("dist-info") for w in (wheel, parent))
    for name in sorted({*wheel.names, *parent.names} - listed.keys()):
        if not name.startswith(renamed):
            is_same = name in wheel and name in parent and wheel.row(name) == parent.row(name)
            if not is_same:
                yield f"{name} changed, and the manifest does not list it"
