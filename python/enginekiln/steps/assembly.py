"""The two steps from upstream's wheel to ours: the slow one ignores the patches."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.engines import engine_of, guard
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import Arch, Archs, backend_of, gpu_code
from enginekiln.gpu.backend import Container
from enginekiln.gpu.elf import is_library
from enginekiln.patches.series import UNPATCHED
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels import ancestry, manifest
from enginekiln.wheels.manifest import ChangedFile, Manifest, Upstream, packages_suffix
from enginekiln.wheels.wheel import Recorded, Wheel, rewrite

Changes = Mapping[str, Recorded | None]


def read_manifest(wheel: Wheel) -> Manifest | None:
    name = f"{wheel.dist_info}/{manifest.FILE}"
    return Manifest.parse(wheel.read(name), f"{wheel.path}: {name}") if name in wheel else None


def prune_wheel(
    upstream: Wheel,
    archs: Archs,
    folder: Path,
    needs: Iterable[str] = (),
    keeps_code: bool = False,
    cubins: Mapping[str, bytes] | None = None,
) -> Path:
    """Write the unpatched wheel for these architectures. `needs` replace pins of its own.

    With `keeps_code`, the libraries stay whole: in an image that has them, cutting adds a copy.
    `cubins` take the place of the PTX that they were compiled from.
    """
    if read_manifest(upstream):
        raise InputError(f"{upstream.path} was built by enginekiln. Start from upstream's wheel.")
    engine, pruned, guards = engine_of(upstream), {}, {}
    with upstream.path.open("rb") as data:
        origin = Upstream(upstream.path.name, hashlib.file_digest(data, "sha256").hexdigest())
    sources = [origin, *(ancestry.read(upstream) or ())]
    if engine.is_pruned:
        libraries = filter(is_library, upstream.names)
        code: list[Container] = []
        if keeps_code:
            for name in libraries:
                code += gpu_code(upstream.read(name), f"{name} in {upstream.path.name}")
        else:
            pruned = {
                n: file for n in libraries if (file := _pruned(upstream, n, archs, code, cubins))
            }
        for arch in archs:
            _require_code(upstream, code, arch)
        init = guard.init_path(engine)
        guards = _compressed(
            {
                init: guard.with_import(bytes(upstream.read(init))),
                guard.module_path(engine): guard.module_source(engine, archs),
                **_jit_modules(engine, upstream, origin, UNPATCHED, False),
            }
        )
    changed = _describe(upstream, pruned, "pruned") + _describe(upstream, guards, "guard")
    described = Manifest(engine.name, upstream.name.version, archs, UNPATCHED, sources, [], changed)
    return _write(upstream, _deflated(upstream, pruned) | guards, described, folder, needs)


def _deflated(upstream: Wheel, changes: Changes) -> dict[str, Recorded | None]:
    """A copy of an install comes uncompressed, as only that has the same bytes with every zlib."""
    names = upstream.names if ancestry.read(upstream) == [] else []
    return {
        name: Recorded.compress(name, upstream.read(name), upstream.is_executable(name))
        for name in names
        if name not in changes
    } | dict(changes)


def _jit_modules(
    engine: Engine, wheel: Wheel, base: Upstream, patch_set: str, changes_kernels: bool
) -> dict[str, bytes]:
    if ancestry.read(wheel) is None:
        return guard.jit_modules(engine, patch_set, changes_kernels)
    # It reports a release's version, so it would find that release's compiled code.
    key = "p" + hashlib.sha256(f"{base.sha256} {patch_set}".encode()).hexdigest()[:10]
    return guard.jit_modules(engine, key, changes_kernels=True)


def _compressed(files: Mapping[str, bytes]) -> dict[str, Recorded]:
    return {name: Recorded.compress(name, data) for name, data in files.items()}


def _require_code(upstream: Wheel, code: list[Container], arch: Arch) -> None:
    """The kernels that every model runs are those compiled for the most architectures.

    Any other may be for one GPU alone, or reach all through PTX while those do not.
    """
    spreads = [{image.arch for image in container.images} for container in code]
    widest = max(map(len, spreads), default=0)
    general = [c for c, spread in zip(code, spreads, strict=True) if len(spread) == widest]
    if widest and not any(container.serving(arch) for container in general):
        held = sorted({image for container in general for image in map(str, container.images)})
        raise InputError(
            f"{upstream.path.name} has no GPU code for {arch} in its general kernels, only for "
            f"{' '.join(held)}. Choose one of those, or a release that supports {arch}."
        )


def _pruned(
    upstream: Wheel,
    name: str,
    archs: Archs,
    code: list[Container],
    cubins: Mapping[str, bytes] | None,
) -> Recorded | None:
    """`code` gains the library's containers, as they were."""
    data, source = upstream.read(name), f"{name} in {upstream.path.name}"
    code += gpu_code(data, source)
    if not backend_of(archs).prune(data, archs, source, cubins or {}):
        return None
    return Recorded.compress(name, data, upstream.is_executable(name))


def patch_wheel(
    pruned: Wheel, overlay: Overlay, built: Sequence[Overlay], folder: Path, suffix: str = ""
) -> Path:
    """Lay a series' changes, and any compiled libraries, over the result of `prune_wheel`.

    `suffix` ends the version, where the same patches can give other bytes.
    """
    base = read_manifest(pruned)
    assert base
    compiled = {name: file for part in built for name, file in part.files.items()}
    rebuilt = [item for part in built for item in part.rebuilt]
    if overlay.needs_compiler and not rebuilt:
        raise InputError(
            "the series changes native sources, which Bazel compiles for one architecture at a "
            "time. Build a wheel for each, or use `enginekiln build`."
        )
    changed = {file.path: file for file in base.changed_files}
    isolation = base.upstream[0], overlay.patch_set, overlay.changes_kernels
    guards = _compressed(_jit_modules(engine_of(pruned), pruned, *isolation))
    kept = {name: file for name, file in compiled.items() if manifest.KEPT in name}
    layers: dict[str, Changes] = {
        "patched": overlay.files,
        "compiled": compiled,
        "kept": kept,
        "guard": guards,
    }
    for origin, files in layers.items():
        for file in _describe(pruned, files, origin):
            original = changed.get(file.path, file).upstream_sha256
            changed[file.path] = file._replace(upstream_sha256=original)
    described = base._replace(
        patch_set=overlay.patch_set + packages_suffix(overlay.packages) + suffix,
        upstream=list(dict.fromkeys(filter(None, [*base.upstream, overlay.sdist]))),
        patches=overlay.patches,
        changed_files=list(changed.values()),
        requirements=overlay.requirements or None,
        packages=overlay.packages or None,
        rebuilt=rebuilt or None,
    )
    return _write(pruned, {**overlay.files, **compiled, **guards}, described, folder)


def _describe(source: Wheel, changes: Changes, origin: str) -> list[ChangedFile]:
    return [
        ChangedFile(
            name,
            origin,
            file.row.sha256 if file else None,
            source.row(name).sha256 if name in source else None,
        )
        for name, file in changes.items()
    ]


def _write(
    source: Wheel, changes: Changes, described: Manifest, folder: Path, needs: Iterable[str] = ()
) -> Path:
    described = described._replace(changed_files=sorted(described.changed_files))
    name = f"{source.dist_info}/{manifest.FILE}"
    path = folder / str(source.name._replace(version=described.version))
    files = {**changes, name: Recorded.compress(name, described.render())}
    rewrite(source, files, path, needs, described.requirements)
    return path
