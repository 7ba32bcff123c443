"""Reads and writes a folder as if it were `/`, so that no path or link can lead out of it."""

import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from e2b_dockerfile_utils import PatternMatcher

from enginekiln.base.errors import InputError
from enginekiln.importer.scripts.layouts import RUN_FOLDER

_MAX_LINKS = 40


def joined(folder: str, path: str) -> str:
    """Join a path to a folder, and return it as a normal absolute path."""
    return "/" + posixpath.normpath(posixpath.join("/", folder, path)).lstrip("/")


def matcher(patterns: list[str], where: object) -> PatternMatcher:
    """Compile .dockerignore patterns. An error names `where` they came from."""
    try:
        return PatternMatcher(patterns)
    except ValueError as error:
        raise InputError(f"{where}: {error}. Correct it.") from None


class Item(NamedTuple):
    """A file, a link or a folder that is being copied into an image."""

    path: str
    real: Path  # Its path on the host.

    @property
    def is_folder(self) -> bool:
        return self.real.is_dir() and not self.real.is_symlink()


class Chroot:
    """A build context or an image's root. Files that match `ignored` are hidden."""

    def __init__(self, root: Path, ignored: PatternMatcher | None = None) -> None:
        self._root, self._ignored = root, ignored

    def real(self, path: str) -> Path:
        """Return the host's path for a path that has no link before its last part."""
        return self._root / path[1:]

    def resolve(self, path: str) -> str:
        """Follow every link in a path, as if the folder were `/`."""
        done, waiting, links = "/", path.split("/"), 0
        while waiting:
            here = joined(done, waiting.pop(0))
            if not os.path.islink(self.real(here)):
                done = here
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise InputError(f"{path} is a loop of links. Remove one.")
            target = os.readlink(self.real(here))
            done = "/" if target.startswith("/") else done
            waiting[:0] = target.split("/")
        return done

    def at(self, path: str) -> Path:
        """Return the host's path for any path, with its links followed."""
        return self.real(self.resolve(path))

    def _is_hidden(self, path: str) -> bool:
        if not self._ignored or path == "/" or not self._ignored.matches(path[1:]):
            return path == RUN_FOLDER
        is_searched = Item(path, self.real(path)).is_folder
        if is_searched and self._ignored.may_match_under(path[1:]):
            return not self._names(path)
        return True

    def _names(self, folder: str) -> list[str]:
        names = sorted(os.listdir(self.real(folder))) if self.real(folder).is_dir() else []
        return [name for name in names if not self._is_hidden(joined(folder, name))]

    def matches(self, pattern: str) -> list[str]:
        """List the existing paths that match a pattern of COPY."""
        found = ["/"]
        for part in filter(None, joined("/", pattern).split("/")):
            if part == "**":
                below = (Item(joined(p, i.path), i.real) for p in found for i in self.walk(p))
                found = [item.path for item in below if item.is_folder]
            elif re.search(r"[*?[]", part):
                names = ((p, name) for p in found for name in self._names(self.resolve(p)))
                found = [joined(p, n) for p, n in names if fnmatchcase(n, part.replace("[^", "[!"))]
            else:
                found = [joined(path, part) for path in found]
        present = (path for path in found if os.path.exists(self.at(path)))
        return [path for path in present if not self._is_hidden(self.resolve(path))]

    def walk(self, path: str) -> Iterator[Item]:
        """Yield a path and all below it, relative to it. Links below it are not followed."""
        start = self.resolve(path)
        waiting = [""]
        while waiting:
            name = waiting.pop()
            yield (item := Item(name, self.real(here := joined(start, name))))
            if item.is_folder:
                waiting += [posixpath.join(name, child) for child in reversed(self._names(here))]

    def make_folder(self, path: str) -> Path:
        try:
            self.at(path).mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            message = f"{path} must be a folder, and a file is in its way. Move it."
            raise InputError(message) from None
        return self.at(path)

    def put(self, item: Item, mode: int | None = None) -> None:
        """Copy an item to its path. `mode` replaces a file's permissions."""
        if item.is_folder:
            is_new = not self.at(item.path).exists()
            folder_mode = item.real.stat().st_mode if mode is None else mode
            real = self.make_folder(item.path)
            if is_new:
                real.chmod(folder_mode & 0o777 | 0o700)
            return
        folder, name = posixpath.split(item.path)
        real = self.make_folder(folder) / name
        if Item(name, real).is_folder:
            raise InputError(f"{item.path} is a folder, and cannot become a file. Rename one.")
        real.unlink(missing_ok=True)
        if item.real.is_symlink():
            real.symlink_to(os.readlink(item.real))
        elif item.real.is_file():
            shutil.copyfile(item.real, real)
            real.chmod((item.real.stat().st_mode if mode is None else mode) & 0o777 | 0o600)
