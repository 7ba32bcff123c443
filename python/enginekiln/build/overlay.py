"""What a series changes in a wheel, compressed once for all architectures."""

import json
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines import guard
from enginekiln.engines.engine import Role, is_cmake_source
from enginekiln.engines.source import File, SourceTree
from enginekiln.patches.patching import PatchedTree
from enginekiln.patches.series import Patch, patch_set
from enginekiln.wheels.archive import Archive, Member, write_archive
from enginekiln.wheels.manifest import AppliedPatch, Upstream
from enginekiln.wheels.wheel import Recorded, Row

_INDEX = ".overlay"
_REFUSALS = {
    Role.NATIVE: "goes into {binary}, which enginekiln cannot compile. Upstream's would be older "
    "than the patch, so remove that file's hunks",
    Role.PACKAGING: "only steers upstream's packaging, which is not run again, so the change "
    "would be lost. Remove that file's hunks",
    Role.UNKNOWN: "is not part of the package. Start paths at the repository's root, as in "
    "a/{package}/__init__.py; `enginekiln import` does so for a diff",
}


class Overlay(NamedTuple):
    patch_set: str
    sdist: Upstream | None
    patches: list[AppliedPatch]
    files: dict[str, Recorded | None]
    needs_compiler: bool = False
    changes_kernels: bool = False  # Those that FlashInfer compiles at run time.

    def write(self, path: Path) -> None:
        rows = {name: file and file.row for name, file in self.files.items()}
        index = json.dumps([*self[:3], rows, *self[4:]]).encode()
        members = [file.member for file in self.files.values() if file]
        write_archive(path, [Member.compress(_INDEX, index), *members])

    @classmethod
    def read(cls, archive: Archive) -> "Overlay":
        name, sdist, patches, rows, *flags = json.loads(archive.read(_INDEX))
        files = {n: row and Recorded(archive.member(n), Row(*row)) for n, row in rows.items()}
        applied = [AppliedPatch(*patch) for patch in patches]
        return cls(name, sdist and Upstream(*sdist), applied, files, *flags)


def compiled_paths(tree: PatchedTree, patch: Patch) -> list[str]:
    """Those of a patch's files that reach the wheel through a compiler."""
    compiles = tree.source.engine.compiles and tree.source.sdist
    return list(filter(is_cmake_source, tree.localize(patch).paths)) if compiles else []


def check_buildable(tree: PatchedTree, patch: Patch) -> None:
    """Refuse a patch whose effect would not reach the wheel."""
    engine, compiled = tree.source.engine, compiled_paths(tree, patch)
    roles = {path: engine.role(path) for path in tree.localize(patch).paths}
    for path, role in roles.items():
        if role in _REFUSALS and path not in compiled:
            binary = f"{engine.name}'s " + ("Rust programs" if "rust" in path else "binaries")
            cause = _REFUSALS[role].format(package=engine.package, binary=binary)
            raise InputError(f"{patch.source} changes {path}, which {cause}.")
    if not compiled and not any(_ships(tree.source, path) for path in roles):
        raise InputError(
            f"{patch.source} changes only {patch.diff.paths[0]} and other files that no wheel "
            "holds. Remove it from the series."
        )


def _ships(source: SourceTree, path: str) -> bool:
    if source.engine.role(path) is not Role.SHIPPED:
        return False
    return path in source.wheel or source.get(path) is None


def _steers_jit(path: str, file: File | None) -> bool:
    is_python = path.endswith(".py") and not path.startswith(
        ("flashinfer/jit/", "flashinfer/data/")
    )
    return not (is_python and file and b"gen_jit_spec" not in file.data)


def make_overlay(source: SourceTree, patches: list[Patch]) -> Overlay:
    tree = PatchedTree(source)
    applied = []
    init = guard.init_path(source.engine)
    for patch in patches:
        check_buildable(tree, patch)
        tree.apply(patch)
        if tree.changes.get(init, True) is None:
            raise InputError(f"{patch.source} deletes {init}, which the package needs. Keep it.")
        paths = tree.localize(patch).paths
        applied.append(AppliedPatch(patch.name, patch.diff.subject, patch.sha256, paths))
    changed = {
        path: file
        for path, file in sorted(tree.changes.items())
        if _ships(source, path) and file != source.get(path)
    }
    if first := changed.get(init):
        changed[init] = first._replace(data=guard.with_import(first.data))
    files = {path: file and Recorded.compress(path, *file) for path, file in changed.items()}
    return Overlay(
        patch_set(patches),
        source.sdist,
        applied,
        files,
        any(compiled_paths(tree, patch) for patch in patches),
        source.engine.package == "flashinfer" and any(map(_steers_jit, changed, changed.values())),
    )
