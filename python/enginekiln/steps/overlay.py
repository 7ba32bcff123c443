"""An overlay: the files that patches or compiles change in a wheel, already compressed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginekiln.engines import guard
from enginekiln.patches.series import patch_set
from enginekiln.wheels.archive import Archive, Member, write_archive
from enginekiln.wheels.manifest import AppliedPatch, Packages, Rebuilt, Requirements, Upstream
from enginekiln.wheels.wheel import Recorded, Row

if TYPE_CHECKING:
    from enginekiln.steps.plan import Plan

OVERLAY = "overlay.zip"
_INDEX = ".overlay"


class Overlay(NamedTuple):
    """Files to lay over a wheel, and what its manifest must say about them."""

    files: dict[str, Recorded | None]  # None deletes a file.
    rebuilt: Sequence[Rebuilt] = ()  # The extensions that the files replace.
    patch_set: str = ""
    sdist: Upstream | None = None
    patches: Sequence[AppliedPatch] = ()
    changes_kernels: bool = False  # Those that the package compiles at run time.
    requirements: Requirements | None = None
    packages: Packages | None = None

    def write(self, path: Path) -> None:
        """Save the overlay as a zip file, whose members a wheel copies without recompressing."""
        rows = {name: file and file.row for name, file in self.files.items()}
        index = json.dumps(self._asdict() | {"files": rows}).encode()
        members = [file.member for file in self.files.values() if file]
        write_archive(path, [Member.compress(_INDEX, index), *members])

    @classmethod
    def read(cls, archive: Archive) -> "Overlay":
        """Load what `write` saved. The archive must stay open while the files are used."""
        fields = json.loads(archive.read(_INDEX))
        rows = fields["files"].items()
        return cls(**fields)._replace(
            files={name: row and Recorded(archive.member(name), Row(*row)) for name, row in rows},
            rebuilt=[Rebuilt(*item) for item in fields["rebuilt"]],
            sdist=fields["sdist"] and Upstream(*fields["sdist"]),
            patches=[AppliedPatch(*patch) for patch in fields["patches"]],
        )


def make_overlay(plan: "Plan", packages: Packages | None = None) -> Overlay:
    """Collect a plan's changes. `packages` are the lane's overrides that the wheel must require."""
    tree, changed = plan.accepted().tree, plan.files
    changed = dict.fromkeys(tree.source.removed_members(packages or {})) | changed
    engine, patches = tree.source.engine, [outcome.patch for outcome in plan.outcomes]
    if engine.is_pruned and (first := changed.get(init := guard.init_path(engine))):
        changed[init] = first._replace(data=guard.with_import(first.data))
    needs = plan.requirements
    if packages:
        from enginekiln.patches import requirements  # noqa: PLC0415 - seldom needed

        needs = needs | requirements.chosen(tree.source.wheel, packages, adds=engine.serves)
    return Overlay(
        {path: file and Recorded.compress(path, *file) for path, file in changed.items()},
        patch_set=patch_set(patches),
        sdist=tree.source.sdist,
        patches=[
            AppliedPatch(p.name, p.diff.subject, p.sha256, tree.localize(p).paths) for p in patches
        ],
        changes_kernels=any(
            engine.affects_jit(path, file and file.data) for path, file in changed.items()
        ),
        requirements=needs or None,
        packages=packages or None,
    )
