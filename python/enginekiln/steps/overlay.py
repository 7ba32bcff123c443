"""What a series changes in a wheel, compressed once for all architectures."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginekiln.engines import guard
from enginekiln.patches.series import patch_set
from enginekiln.wheels.archive import Archive, Member, write_archive
from enginekiln.wheels.manifest import AppliedPatch, Packages, Rebuilt, Requirements, Upstream
from enginekiln.wheels.wheel import Recorded, Row

if TYPE_CHECKING:
    from enginekiln.steps.plan import Plan

_INDEX = ".overlay"


class Overlay(NamedTuple):
    patch_set: str
    sdist: Upstream | None
    patches: list[AppliedPatch]
    files: dict[str, Recorded | None]
    needs_compiler: bool = False
    changes_kernels: bool = False  # Those that the package compiles at run time.
    requirements: Requirements = {}  # noqa: RUF012 - never changed
    packages: Packages = {}  # noqa: RUF012 - never changed
    rebuilt: list[Rebuilt] = []  # noqa: RUF012 - never changed

    @classmethod
    def of(cls, files: dict[str, Recorded | None], *rebuilt: Rebuilt) -> "Overlay":
        """For compiled files."""
        return cls("", None, [], files, rebuilt=list(rebuilt))

    def write(self, path: Path) -> None:
        rows = {name: file and file.row for name, file in self.files.items()}
        index = json.dumps([*self[:3], rows, *self[4:]]).encode()
        members = [file.member for file in self.files.values() if file]
        write_archive(path, [Member.compress(_INDEX, index), *members])

    @classmethod
    def read(cls, archive: Archive) -> "Overlay":
        name, sdist, patches, rows, *flags, rebuilt = json.loads(archive.read(_INDEX))
        files = {n: row and Recorded(archive.member(n), Row(*row)) for n, row in rows.items()}
        applied = [AppliedPatch(*patch) for patch in patches]
        read = cls(name, sdist and Upstream(*sdist), applied, files, *flags)
        return read._replace(rebuilt=[Rebuilt(*item) for item in rebuilt])


def make_overlay(plan: "Plan", packages: Packages | None = None) -> Overlay:
    """`packages` are the lane's own choices, for a wheel that must ask for them."""
    tree, changed = plan.accepted().tree, plan.files
    engine, patches = tree.source.engine, [step.patch for step in plan.steps]
    if engine.is_pruned and (first := changed.get(init := guard.init_path(engine))):
        changed[init] = first._replace(data=guard.with_import(first.data))
    needs = plan.requirements
    if packages:
        from enginekiln.patches import requirements  # noqa: PLC0415 - seldom needed

        needs = needs | requirements.chosen(tree.source.wheel, packages, adds=engine.serves)
    return Overlay(
        patch_set(patches),
        tree.source.sdist,
        [AppliedPatch(p.name, p.diff.subject, p.sha256, tree.localize(p).paths) for p in patches],
        {path: file and Recorded.compress(path, *file) for path, file in changed.items()},
        bool(plan.stale),
        any(engine.steers_jit(path, file and file.data) for path, file in changed.items()),
        needs,
        packages or {},
    )
