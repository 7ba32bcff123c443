"""Writes wheels: first upstream's without other GPUs' code, then that one with the patches."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.engines import engine_of, guard, holds_kernels
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import Arch, Archs, backend_of, require_vendor
from enginekiln.gpu.backend import Container
from enginekiln.gpu.elf import is_library
from enginekiln.patches.series import UNPATCHED
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels import ancestry, manifest
from enginekiln.wheels.binaries import backend_of_wheel
from enginekiln.wheels.manifest import ChangedFile, Manifest, Upstream
from enginekiln.wheels.wheel import Recorded, Wheel, rewrite

Changes = Mapping[str, Recorded | None]


def read_manifest(wheel: Wheel) -> Manifest | None:
    """Return what a wheel from enginekiln says about itself, or None for any other wheel."""
    name = f"{wheel.dist_info}/{manifest.FILE}"
    return Manifest.parse(wheel.read(name), f"{wheel.path}: {name}") if name in wheel else None


def prune_wheel(
    upstream: Wheel,
    archs: Archs,
    folder: Path,
    needs: Iterable[str] = (),
    keep_code: bool = False,
    cubins: Mapping[str, bytes] | None = None,
) -> Path:
    """Write the unpatched wheel for these architectures, with the GPU check added.

    `needs` are requirements that replace the wheel's own pins. `cubins` take the place of the PTX
    that they were compiled from. With `keep_code` the libraries stay whole, because in an image
    that already has them, a pruned copy would only add to the size.
    """
    if read_manifest(upstream):
        raise InputError(f"{upstream.path} was built by enginekiln. Start from upstream's wheel.")
    engine, pruned, guards = engine_of(upstream), {}, {}
    origin = Upstream(upstream.path.name, sha256_of(upstream.path))
    sources = [origin, *(ancestry.read(upstream) or ())]
    if holds_kernels(engine):
        keep_code |= not engine.is_pruned
        require_vendor(backend_of_wheel(upstream), archs, upstream.path.name)
        backend, code = backend_of(archs), list[Container]()
        for name in filter(is_library, upstream.names):
            data, source = upstream.read(name), f"{name} in {upstream.path.name}"
            code += backend.containers(data, source)
            if not keep_code and backend.prune(data, archs, source, cubins or {}):
                pruned[name] = Recorded.compress(name, data, upstream.is_executable(name))
            del data  # A library can have a gigabyte, so never hold two at once.
        for arch in archs:
            _require_code(upstream, code, arch)
    if engine.is_pruned:
        init = guard.init_path(engine)
        checks = {
            init: guard.with_import(bytes(upstream.read(init))),
            guard.module_path(engine): guard.module_source(engine, archs),
        }
        guards = _compressed(checks | _jit_modules(engine, upstream, origin, UNPATCHED, False))
    changed = _describe(upstream, pruned, "pruned") + _describe(upstream, guards, "guard")
    described = Manifest(engine.name, upstream.name.version, archs, UNPATCHED, sources, [], changed)
    return _write(upstream, _deflated(upstream, pruned) | guards, described, folder, needs)


def _deflated(upstream: Wheel, changes: Changes) -> dict[str, Recorded | None]:
    """Add compressed copies of all other files, if the wheel is a copy of an installed package.

    Such a copy is stored uncompressed, because only that has the same bytes with every zlib.
    """
    names = upstream.names if ancestry.read(upstream) == [] else []
    return {
        name: Recorded.compress(name, upstream.read(name), upstream.is_executable(name))
        for name in names
        if name not in changes
    } | dict(changes)


def _jit_modules(
    engine: Engine, wheel: Wheel, base: Upstream, patch_set: str, changes_kernels: bool
) -> dict[str, bytes]:
    """Return the embedded modules that give these patches a JIT cache of their own."""
    if ancestry.read(wheel) is None:
        return guard.jit_modules(engine, patch_set, changes_kernels)
    # A wheel made from a source tree reports a release's version, and would find its JIT cache.
    key = "p" + hashlib.sha256(f"{base.sha256} {patch_set}".encode()).hexdigest()[:10]
    return guard.jit_modules(engine, key, changes_kernels=True)


def _compressed(files: Mapping[str, bytes]) -> dict[str, Recorded]:
    return {name: Recorded.compress(name, data) for name, data in files.items()}


def _require_code(upstream: Wheel, code: list[Container], arch: Arch) -> None:
    """Refuse an architecture for which the kernels that every model runs have no code.

    Those kernels are the ones compiled for the most architectures. Any other may be meant for one
    GPU alone, or may reach all GPUs through PTX while the general ones do not.
    """
    widths = [len({image.arch for image in container.images}) for container in code]
    widest = max(widths, default=0)
    general = [each for each, width in zip(code, widths, strict=True) if width == widest]
    if widest and not any(container.serving(arch) for container in general):
        held = sorted({image for container in general for image in map(str, container.images)})
        raise InputError(
            f"{upstream.path.name} has no GPU code for {arch} in its general kernels, only for "
            f"{' '.join(held)}. Choose one of those, or a release that supports {arch}."
        )


def patch_wheel(
    pruned: Wheel, overlay: Overlay, built: Sequence[Overlay], folder: Path, label: str
) -> Path:
    """Lay a series' changes, and any compiled libraries, over the result of `prune_wheel`.

    `label` follows the architectures in the new wheel's version.
    """
    base = read_manifest(pruned)
    assert base
    compiled = {name: file for each in built for name, file in each.files.items()}
    rebuilt = [item for each in built for item in each.rebuilt]
    changed = {file.path: file for file in base.changed_files}
    isolation = base.upstream[0], overlay.patch_set, overlay.changes_kernels
    guards = _compressed(_jit_modules(engine_of(pruned), pruned, *isolation))
    originals = {name: file for name, file in compiled.items() if manifest.KEPT in name}
    layers: dict[str, Changes] = {
        "patched": overlay.files,
        "compiled": compiled,
        "kept": originals,
        "guard": guards,
    }
    for origin, files in layers.items():
        for file in _describe(pruned, files, origin):
            original = changed.get(file.path, file).upstream_sha256
            changed[file.path] = file._replace(upstream_sha256=original)
    described = base._replace(
        patch_set=label,
        upstream=list(dict.fromkeys(filter(None, [*base.upstream, overlay.sdist]))),
        patches=list(overlay.patches),
        changed_files=list(changed.values()),
        requirements=overlay.requirements,
        packages=overlay.packages,
        rebuilt=rebuilt or None,
    )
    return _write(pruned, {**overlay.files, **compiled, **guards}, described, folder)


def _describe(source: Wheel, changes: Changes, origin: str) -> list[ChangedFile]:
    """List changed files for the manifest, each with its hash before and after."""
    before = {name: source.row(name).sha256 for name in changes if name in source}
    after = {name: file.row.sha256 for name, file in changes.items() if file}
    return [ChangedFile(name, origin, after.get(name), before.get(name)) for name in changes]


def _write(
    source: Wheel, changes: Changes, described: Manifest, folder: Path, needs: Iterable[str] = ()
) -> Path:
    """Copy a wheel with the changes and a new manifest, and return the copy's path."""
    described = described._replace(changed_files=sorted(described.changed_files))
    name = f"{source.dist_info}/{manifest.FILE}"
    path = folder / str(source.name._replace(version=described.version))
    files = {**changes, name: Recorded.compress(name, described.render())}
    rewrite(source, files, path, needs, described.requirements)
    return path
