"""A throw-away copy of the engine, as in site-packages, and what a script did to it."""

import hashlib
import os
import stat
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.engines.engine import SITE, Role
from enginekiln.engines.source import File
from enginekiln.gpu.elf import is_library
from enginekiln.importer.litter import is_bytecode
from enginekiln.patches.patching import Files, PatchedTree, write_file
from enginekiln.patches.series import read_patch_bytes

# Libraries take gigabytes, and no patch can change one. A copy of this is refused as binary too.
_LIBRARY = File(b"\0", executable=True)
# What only a checkout has. Scripts that are written for one edit these too.
_FROM_SDIST = (Role.NATIVE, Role.OTHER_DEVICE, Role.REQUIREMENTS, Role.PACKAGING)


def entries(folder: Path) -> dict[str, os.stat_result]:
    """All below it but folders. No link is followed."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders + files):
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                found[path[len(str(folder)) + 1 :]] = status
            elif status.st_mode & 0o700 != 0o700:
                os.chmod(path, 0o755)
    return found


def _digest(file: File) -> tuple[bytes, bool]:
    return hashlib.sha256(file.data).digest(), file.executable


class Stage:
    def __init__(self, tree: PatchedTree, folder: Path) -> None:
        self.folder, self._tree = folder, tree
        source, role = tree.source, tree.source.engine.role
        installed = (source.engine.tree_path(SITE + name) for name in source.wheel.names)
        paths = [
            *(path for path in source.paths if role(path) in _FROM_SDIST),
            *installed,
            *(path for path in tree.changes if role(path) in (Role.SHIPPED, *_FROM_SDIST)),
        ]
        # The tree's path for each name in the folder.
        self.paths = {p.removeprefix(SITE): p for p in paths if tree.changes.get(p, True)}
        self._digests = {name: self._write(name) for name in self.paths}

    def _write(self, name: str) -> tuple[bytes, bool]:
        file = _LIBRARY if is_library(name) else self._tree.get(self.paths[name])
        assert file
        write_file(self.folder / name, file)
        return _digest(file)

    def _read(self, name: str, status: os.stat_result) -> File:
        if not status.st_mode & stat.S_IRUSR:
            (self.folder / name).chmod(0o644)
        data = read_patch_bytes(self.folder / name, name)
        return File(data, bool(status.st_mode & stat.S_IXUSR))

    def _is_intact(self, name: str, status: os.stat_result) -> bool:
        """By content, since a script can set a file's times."""
        if name not in self._digests or not stat.S_ISREG(status.st_mode):
            return False
        if not status.st_mode & stat.S_IRUSR:
            return False
        with open(self.folder / name, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        return (digest, bool(status.st_mode & stat.S_IXUSR)) == self._digests[name]

    def touched(self) -> dict[str, os.stat_result | None]:
        found = entries(self.folder)
        gone = dict.fromkeys(self.paths.keys() - found.keys())
        return gone | {name: s for name, s in found.items() if not self._is_intact(name, s)}

    def undo(self, touched: dict[str, os.stat_result | None]) -> None:
        for name in (name for name, status in touched.items() if status):
            (self.folder / name).unlink()
        for parent, _, _ in os.walk(self.folder, topdown=False):
            if parent != str(self.folder) and not os.listdir(parent):
                os.rmdir(parent)
        for name in touched.keys() & self.paths.keys():
            self._write(name)

    def changes(self, touched: dict[str, os.stat_result | None], script: object) -> Files:
        """By their paths in the tree."""
        engine = self._tree.source.engine
        files: Files = {}
        for name, status in sorted(touched.items()):
            if is_bytecode(name) and name not in self.paths:
                continue
            if status and not stat.S_ISREG(status.st_mode):
                raise InputError(
                    f"{script} makes {name} a device, or a link to nothing that can be copied. "
                    "A wheel holds only plain files."
                )
            is_beside = engine.role(name) is Role.UNKNOWN
            path = self.paths.get(name, SITE + name if is_beside else name)
            file = status and self._read(name, status)
            if not (file and name in self.paths and file.data == _LIBRARY.data):
                files[path] = file
        return files
