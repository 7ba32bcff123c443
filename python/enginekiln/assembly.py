"""The two steps from upstream's wheel to ours: the slow one ignores the patches."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from enginekiln import fatbin, guard, manifest
from enginekiln.arch import Arch
from enginekiln.engine import find_engine
from enginekiln.errors import InputError
from enginekiln.manifest import ChangedFile, Manifest, Upstream
from enginekiln.overlay import Overlay
from enginekiln.series import UNPATCHED
from enginekiln.wheel import Recorded, Wheel, rewrite

Changes = Mapping[str, Recorded | None]


def read_manifest(wheel: Wheel) -> Manifest | None:
    name = f"{wheel.dist_info}/{manifest.FILE}"
    return Manifest.parse(wheel.read(name), f"{wheel.path}: {name}") if name in wheel else None


def prune_wheel(upstream: Wheel, arch: Arch, folder: Path) -> Path:
    """Write the unpatched wheel for one architecture."""
    if read_manifest(upstream):
        raise InputError(f"{upstream.path} was built by enginekiln. Start from upstream's wheel.")
    engine = find_engine(upstream.name.distribution)
    libraries = filter(fatbin.is_library, upstream.names)
    pruned = {name: file for name in libraries if (file := _pruned(upstream, name, arch))}
    init, module = guard.init_path(engine), guard.module_path(engine)
    guards = {
        init: Recorded.compress(init, guard.with_import(bytes(upstream.read(init)))),
        module: Recorded.compress(module, guard.module_source(engine, arch)),
    }
    with upstream.path.open("rb") as data:
        origin = Upstream(upstream.path.name, hashlib.file_digest(data, "sha256").hexdigest())
    changed = _describe(upstream, pruned, "pruned") + _describe(upstream, guards, "guard")
    described = Manifest(engine.name, upstream.name.version, arch, UNPATCHED, [origin], [], changed)
    return _write(upstream, pruned | guards, described, folder)


def _pruned(upstream: Wheel, name: str, arch: Arch) -> Recorded | None:
    data = upstream.read(name)
    if not fatbin.prune(data, arch, f"{name} in {upstream.path.name}"):
        return None
    return Recorded.compress(name, data, upstream.is_executable(name))


def patch_wheel(pruned: Wheel, overlay: Overlay, compiled: Changes, folder: Path) -> Path:
    """Lay a series' changes, and any compiled extensions, over the result of `prune_wheel`."""
    if overlay.needs_compiler and not compiled:
        raise InputError("the series changes native sources, and no extension was compiled.")
    base = read_manifest(pruned)
    assert base
    changed = {file.path: file for file in base.changed_files}
    for file in _describe(pruned, overlay.files, "patched") + _describe(
        pruned, compiled, "compiled"
    ):
        original = changed.get(file.path, file).upstream_sha256
        changed[file.path] = file._replace(upstream_sha256=original)
    described = base._replace(
        patch_set=overlay.patch_set,
        upstream=base.upstream + ([overlay.sdist] if overlay.sdist else []),
        patches=overlay.patches,
        changed_files=list(changed.values()),
    )
    return _write(pruned, {**overlay.files, **compiled}, described, folder)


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


def _write(source: Wheel, changes: Changes, described: Manifest, folder: Path) -> Path:
    described = described._replace(changed_files=sorted(described.changed_files))
    name = f"{source.dist_info}/{manifest.FILE}"
    path = folder / str(source.name._replace(version=described.version))
    rewrite(source, {**changes, name: Recorded.compress(name, described.render())}, path)
    return path
