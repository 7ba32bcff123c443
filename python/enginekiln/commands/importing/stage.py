"""A throw-away virtual environment that holds the engine, and what a script did to it."""

import os
import shutil
import stat
import sys
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.commands.importing.litter import is_litter
from enginekiln.engines.engine import Role
from enginekiln.engines.source import File
from enginekiln.gpu import fatbin
from enginekiln.patches.patching import Files, PatchedTree, write_file
from enginekiln.patches.series import read_patch_bytes

PYTHON = "python{}.{}".format(*sys.version_info)
SITE = f"venv/lib/{PYTHON}/site-packages"
_GUEST = Path(__file__).with_name("guest")
_LONG_AGO = 1_000_000_000


class Stage:
    def __init__(self, tree: PatchedTree, folder: Path) -> None:
        self.folder, self.site, self._tree = folder, folder / SITE, tree
        source = tree.source
        self._paths = {
            path
            for path in [*source.paths, *tree.changes]
            if tree.changes.get(path, True)
            and (
                path in source.wheel
                or path in tree.changes
                or source.engine.role(path) is Role.NATIVE
            )
        }
        self._stamps: dict[str, tuple[int, int]] = {}

    def _original(self, path: str) -> File | None:
        """Libraries take gigabytes, and no patch can change one."""
        if path not in self._paths:
            return None
        return File(b"", executable=True) if fatbin.is_library(path) else self._tree.get(path)

    def _entries(self) -> dict[str, os.stat_result]:
        found = {}
        for parent, folders, files in os.walk(self.site):
            for path in (os.path.join(parent, name) for name in folders + files):
                status = os.lstat(path)
                if not stat.S_ISDIR(status.st_mode):
                    found[os.path.relpath(path, self.site)] = status
                elif status.st_mode & 0o700 != 0o700:
                    os.chmod(path, 0o755)
        return found

    def _touched(self) -> dict[str, os.stat_result | None]:
        entries = self._entries()
        gone = dict.fromkeys(self._paths - entries.keys())
        return gone | {
            path: status
            for path, status in entries.items()
            if self._stamps.get(path) != (status.st_mtime_ns, status.st_ctime_ns)
        }

    def reset(self) -> None:
        """Write the copy, or undo a run."""
        touched = self._touched()
        for path in (path for path, status in touched.items() if status):
            (self.site / path).unlink()
        for path in touched:
            if file := self._original(path):
                if (self.site / path).is_dir():
                    shutil.rmtree(self.site / path)
                write_file(self.site / path, file)
                os.utime(self.site / path, (_LONG_AGO, _LONG_AGO))
                status = (self.site / path).stat()
                self._stamps[path] = status.st_mtime_ns, status.st_ctime_ns

    def equip(self, python_home: Path) -> None:
        """`python_home` is where the script will see this Python."""
        programs = self.folder / "venv/bin"
        programs.mkdir(parents=True)
        real = (
            python_home
            / "bin"
            / Path(getattr(sys, "_base_executable", sys.executable)).resolve().name
        )
        for name in ("python", "python3", PYTHON, *(f"python3.{minor}" for minor in range(9, 15))):
            if not (programs / name).is_symlink():
                (programs / name).symlink_to(real)
        for name in ("pip", "pip3"):
            write_file(programs / name, File(b'#!/bin/sh\nexec python3 -m pip "$@"\n', True))
        write_file(programs / "sudo", File(b'#!/bin/sh\nexec "$@"\n', True))
        settings = f"home = {real.parent}\ninclude-system-site-packages = false\n"
        (self.folder / "venv/pyvenv.cfg").write_text(settings)
        shutil.copytree(_GUEST, self.folder / "guest", ignore=shutil.ignore_patterns("__pycache__"))

    def changes(self, script: str) -> Files:
        files: Files = {}
        for path, status in sorted(self._touched().items()):
            if path.endswith(".rej") and status:
                warn(f"{script} left {path}, so a hunk of its diff did not fit")
            if (path not in self._paths and is_litter(path)) or ".dist-info/" in path:
                continue
            if status and not stat.S_ISREG(status.st_mode):
                raise InputError(
                    f"{script} makes {path} a link or a device, which a wheel cannot hold."
                )
            old, new = self._original(path), None
            if status:
                (self.site / path).chmod(0o644)
                executable = old.executable if old else bool(status.st_mode & 0o100)
                new = File(read_patch_bytes(self.site / path, path), executable)
            if new != old:
                files[path] = new
        replaced = {old.data for path in files if (old := self._original(path)) and old.data}
        # A new file with a changed one's old bytes is a backup, whatever its name.
        moved = {
            old.data for path, new in files.items() if not new and (old := self._original(path))
        }
        return {
            path: file
            for path, file in files.items()
            if path in self._paths or not (file and file.data in replaced - moved)
        }
