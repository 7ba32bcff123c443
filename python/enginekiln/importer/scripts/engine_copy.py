"""Writes a temporary copy of the engine, as in site-packages, and finds what a script changed."""

import hashlib
import os
import stat
from collections.abc import Collection
from pathlib import Path

from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import progress
from enginekiln.engines.engine import SITE, Role
from enginekiln.engines.source import File
from enginekiln.gpu.elf import is_library
from enginekiln.importer.ignored_files import is_bytecode
from enginekiln.patches.patching import Files, PatchedTree, write_file
from enginekiln.patches.series import read_patch_bytes

# Written in place of each library, as those take gigabytes and no patch can change one. It holds a
# NUL, so a script's copy of it is refused as a binary file, like a copy of the real one.
_LIBRARY = File(b"\0", executable=True)
# Files that only a checkout has. They are copied too, as some scripts are written for a checkout.
_FROM_SDIST = (Role.NATIVE, Role.OTHER_DEVICE, Role.REQUIREMENTS, Role.PACKAGING)


def entries(folder: Path) -> dict[str, os.stat_result]:
    """List all files and links below a folder, and make its folders readable. Follow no link."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders + files):
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                found[path[len(str(folder)) + 1 :]] = status
            elif status.st_mode & 0o700 != 0o700:
                os.chmod(path, 0o755)
    return found


class EngineCopy:
    def __init__(self, tree: PatchedTree, folder: Path, is_checkout: bool = True) -> None:
        """Unless the folder `is_checkout`, it gets only the files that the wheel installs."""
        self.folder, self.tree = folder, tree
        source, role = tree.source, tree.source.engine.role
        installed = (source.engine.tree_path(SITE + name) for name in source.wheel.names)
        others = _FROM_SDIST if is_checkout else ()
        paths = [
            *(path for path in source.paths if role(path) in others),
            *installed,
            *(path for path in tree.changes if role(path) in (Role.SHIPPED, *others)),
        ]
        # The tree's path for each name in the folder.
        self.paths = {p.removeprefix(SITE): p for p in paths if tree.changes.get(p, True)}
        self._digests = {}
        with progress(f"Unpacking {source}", len(self.paths), "files") as advance:
            for name in self.paths:
                self._digests[name] = self._write(name)
                advance(1)

    def _write(self, name: str) -> tuple[str, bool]:
        """Write one file, and return its hash and whether it is executable."""
        file = _LIBRARY if is_library(name) else self.tree.get(self.paths[name])
        assert file
        write_file(self.folder / name, file)
        return hashlib.sha256(file.data).hexdigest(), file.executable

    def _read(self, name: str, status: os.stat_result) -> File:
        if not status.st_mode & stat.S_IRUSR:
            (self.folder / name).chmod(0o644)
        data = read_patch_bytes(self.folder / name, name)
        return File(data, bool(status.st_mode & stat.S_IXUSR))

    def _is_intact(self, name: str, status: os.stat_result) -> bool:
        """Say whether a file is unchanged. Compare content, as a script can set a file's times."""
        mode = status.st_mode
        if name not in self._digests or not (stat.S_ISREG(mode) and mode & stat.S_IRUSR):
            return False
        return (sha256_of(self.folder / name), bool(mode & stat.S_IXUSR)) == self._digests[name]

    def touched(self, only: Collection[str] = ()) -> dict[str, os.stat_result | None]:
        """Return the status of each changed or new file, and None for each deleted one.

        If `only` names some existing files, no others are looked at.
        """
        found = {name: os.lstat(self.folder / name) for name in only} or entries(self.folder)
        gone = dict.fromkeys(() if only else self.paths.keys() - found.keys())
        return gone | {name: s for name, s in found.items() if not self._is_intact(name, s)}

    def undo(self, touched: dict[str, os.stat_result | None]) -> None:
        """Restore the files that `touched` returned."""
        for name in (name for name, status in touched.items() if status):
            (self.folder / name).unlink()
        for parent, _, _ in os.walk(self.folder, topdown=False):
            if parent != str(self.folder) and not os.listdir(parent):
                os.rmdir(parent)
        for name in touched.keys() & self.paths.keys():
            self._write(name)

    def changes(self, touched: dict[str, os.stat_result | None], script: object) -> Files:
        """Read the touched files, by their paths in the tree. Errors name `script`."""
        files: Files = {}
        for name, status in sorted(touched.items()):
            if is_bytecode(name) and name not in self.paths:
                continue
            if status and not stat.S_ISREG(status.st_mode):
                raise InputError(
                    f"{script} makes {name} a device, or a link to nothing that can be copied. "
                    "A wheel holds only plain files."
                )
            file = status and self._read(name, status)
            if not (file and name in self.paths and file.data == _LIBRARY.data):
                files[self.tree_path(name)] = file
        return files

    def tree_path(self, name: str) -> str:
        """Return the tree's path for a file of the folder."""
        is_beside = self.tree.source.engine.role(name) is Role.UNKNOWN
        return self.paths.get(name, SITE + name if is_beside else name)
