"""Holds the sandbox's site-packages: the engine, and the companions whose files are needed."""

import os
from collections.abc import Collection
from pathlib import Path

from enginekiln.importer.scripts.engine_copy import EngineCopy
from enginekiln.patches.patching import PatchedTree

# By package: the status of each changed or new file, and None for each deleted one.
Touched = dict[str, dict[str, os.stat_result | None]]


class SitePackages:
    """One folder with a copy of each unpacked package, whose changes can be read and undone."""

    def __init__(self, engine: PatchedTree, folder: Path, is_checkout: bool = True) -> None:
        """Unless the folder `is_checkout`, it gets only the files that the wheel installs."""
        self.engine_copy = EngineCopy(engine, folder, is_checkout)
        self._engine = engine.source.engine.name
        self.copies = {self._engine: self.engine_copy}  # The engine, then its companions.

    def install(self, name: str, tree: PatchedTree) -> None:
        """Unpack a companion beside the engine."""
        if name not in self.copies:
            self.copies[name] = EngineCopy(tree, self.engine_copy.folder, is_checkout=False)

    @property
    def variable(self) -> tuple[str, str]:
        """The variable that tells the sandbox's Python which packages have real files."""
        names = (path for copy in self.copies.values() for path in copy.paths)
        tops = {path.split("/")[0] for path in names if path.split("/")[1:] == ["__init__.py"]}
        tops |= {copy.tree.source.engine.package for copy in self.copies.values()}
        return "ENGINEKILN_UNPACKED", " ".join(sorted(tops))

    def owners(self) -> dict[str, str]:
        """Map each top-level file or folder to the first package that has it."""
        copies = reversed(self.copies.items())
        return {path.partition("/")[0]: name for name, copy in copies for path in copy.paths}

    def touched(self, only: Collection[str] = ()) -> Touched:
        """Find each package's touched files. A new one beside the packages is the engine's.

        If `only` names some existing files, no others are looked at.
        """
        owners = self.owners()
        return {
            name: {
                path: status
                for path, status in copy.touched(only).items()
                if owners.get(path.partition("/")[0], self._engine) == name
            }
            for name, copy in self.copies.items()
        }

    def undo(self, touched: Touched) -> None:
        """Restore the files that `touched` returned."""
        for name, files in touched.items():
            self.copies[name].undo(files)
