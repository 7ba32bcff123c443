"""The files around a script that it may read. The rest of the machine stays out of sight."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import git
from enginekiln.base.text import decode
from enginekiln.engines.source import File
from enginekiln.importer.litter import SOURCES, is_bytecode, is_private
from enginekiln.importer.scripts import recipes

_PROGRAMS, _DIFFS = (".py", ".sh", ".bash"), (".patch", ".diff")
_CLIMBS = re.compile(r"(?<!\.)\.\.(?!\.)|\./\w+/|\.parents\b|parent\.parent|dirname[^\n]*dirname")
_FOR_GIT = (".gitignore", ".gitkeep", ".gitattributes")
_LEVELS_WITHOUT_GIT = 3
_MAX_FILES, _MAX_BYTES = 5000, 4 << 20


class Belongings(NamedTuple):
    """Paths start with the name of the highest folder that the script may look into."""

    script: str
    files: dict[str, File]
    text: str  # Its arguments, its code, and that of the scripts and diffs that it names.
    withheld: list[str]  # Those that it names, or whose folder it names, and does not get.
    in_repository: bool
    renamed: dict[str, str]  # By the fixed path at which the repository's recipes put each.


def without_comments(text: str) -> str:
    return re.sub(r"^[ \t]*#.*", "", text, flags=re.M)


def belongings(script: Path, text: str, arguments: str) -> Belongings:
    """The source files of its folder, and what it or its helpers name beside and above it."""
    search = _Search(script, f"{arguments}\n{without_comments(text)}")
    while search.look():
        pass
    start = search.folders[-1]

    def name(path: Path) -> str:
        return f"{start.name or 'root'}/{path.relative_to(start).as_posix()}"

    return Belongings(
        name(script),
        {name(path): file for path, file in search.files.items()},
        search.text,
        sorted(map(name, search.withheld - search.files.keys())),
        bool(search.tracked),
        {target: name(path) for target, path in search.renamed.items() if path in search.files},
    )


def _holds_home(folder: Path) -> bool:
    return Path.home().resolve().is_relative_to(folder)


def _is_shared(folder: Path) -> bool:
    """A home folder, or one like /tmp: what lies there has nothing to do with the script."""
    return _holds_home(folder) or bool(folder.stat().st_mode & stat.S_ISVTX)


def folders_up_from(start: Path) -> list[Path]:
    """It and those above it, up to a repository's root and short of a shared one."""
    folders = [start]
    for folder in start.parents:
        if _is_shared(folder) or (folders[-1] / ".git").exists():
            break
        folders.append(folder)
    return folders


def _listed(repository: Path, *options: str) -> set[Path]:
    # A repository's settings could otherwise name a program for git to run.
    result = git.run(repository, "-c", "core.fsmonitor=false", "ls-files", "-z", *options)
    return {repository / name for name in decode(result.stdout).split("\0") if name}


class _Search:
    def __init__(self, script: Path, text: str) -> None:
        self.text, self._script = text, script
        self.files = {script: File(script.read_bytes(), executable=True)}
        self.withheld: set[Path] = set()
        self.tracked: set[Path] = set()
        self._ignored: set[Path] = set()
        self._read = {script}
        self._words: set[str] = set()
        start = script.parent
        self.folders = [start] if _is_shared(start) else folders_up_from(start)
        if ((top := self.folders[-1]) / ".git").exists() and not _is_shared(top):
            ignored = _listed(top, "--others", "--ignored", "--exclude-standard", "--directory")
            if ignored.isdisjoint([script, *script.parents]):
                self.tracked, self._ignored = _listed(top), ignored
        if not self.tracked:
            del self.folders[_LEVELS_WITHOUT_GIT + 1 :]
        self.renamed: dict[str, Path] = {}
        self._renamings = recipes.renamings(self.tracked)

    def look(self) -> bool:
        """Whether it met more helpers, which may name more files."""
        known = len(self._read)
        self._words = {w for word in (r"[\w.+-]+", r"\w+") for w in re.findall(word, self.text)}
        climbs = self.tracked or _CLIMBS.search(self.text)
        for folder in self.folders if climbs else self.folders[:1]:
            for path, is_reached in self._walk(folder, True, ()):
                self._offer(path, folder, is_reached)
        for target in self._renamings.keys() & set(re.findall(r"/[\w.+@/-]+", self.text)):
            if file := recipes.nearest(self._renamings[target], self.tracked, self._script):
                self.renamed[target] = file
                self._take(file, is_allowed=True, is_wanted=True, is_named=True)
        return len(self._read) > known

    def _is_named(self, path: Path) -> bool:
        return path.name in self._words or (path.suffix == ".py" and path.stem in self._words)

    def _walk(
        self, folder: Path, is_reached: bool, passed: tuple[Path, ...]
    ) -> Iterator[tuple[Path, bool]]:
        """Each file, and whether the script names every folder on the way to it."""
        for path in sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else ():
            is_named = self._is_named(path)
            if path.name in _FOR_GIT:
                continue
            if not os.path.isdir(path):
                yield path, is_reached
            elif (is_named or passed) and path not in self.folders and not is_bytecode(path.name):
                if self._is_barred(path) or path.resolve() in passed:
                    self.withheld.add(path)
                else:
                    yield from self._walk(path, is_reached and is_named, (*passed, path.resolve()))

    def _is_barred(self, path: Path) -> bool:
        """A link counts as what it leads to as well."""
        real, top = Path(os.path.realpath(path)), self.folders[-1]
        limit = top if self.tracked or real == path else self.folders[0]
        return (
            not real.is_relative_to(limit)
            or is_private(path.name)
            or any(map(is_private, real.relative_to(top).parts[self._depth(real) :]))
            or not self._ignored.isdisjoint([path, real, *real.parents])
            or (os.path.isdir(real) and (_holds_home(real) or _holds_home(self.folders[0])))
        )

    def _depth(self, path: Path) -> int:
        """How many of its folders below the highest it shares with the script."""
        shared = next(at for at, folder in enumerate(self.folders) if path.is_relative_to(folder))
        return len(self.folders) - 1 - shared

    def _offer(self, path: Path, start: Path, is_reached: bool) -> None:
        is_source = path.name.endswith(SOURCES)
        is_beside = start == self.folders[0]
        in_pattern = path.suffix != "" and f"*{path.suffix}" in self.text
        is_named = is_reached and (self._is_named(path) or in_pattern)
        is_wanted = is_named or path.parent != start
        if _holds_home(start):
            is_wanted = self._is_named(path)
            is_allowed = is_source and is_wanted
        elif is_beside or path in self.tracked:
            is_allowed = is_wanted or (is_beside and is_source)
        else:
            # Nothing shows that these belong with the script, so it must spell them out.
            is_named = is_reached and self._is_named(path)
            is_wanted = is_named or f"./{path.relative_to(start).parts[0]}" in self.text
            is_allowed = is_source and is_wanted
        self._take(path, is_allowed, is_wanted, is_named)

    def _take(self, path: Path, is_allowed: bool, is_wanted: bool, is_named: bool) -> None:
        if path not in self.files and is_allowed and (file := self._file(path)):
            self.files[path] = file
        if path not in self.files:
            self.withheld.update([path] if is_wanted else [])
        elif is_named and path not in self._read and path.name.endswith(_PROGRAMS + _DIFFS):
            self._read.add(path)
            text = decode(self.files[path].data)
            if path.name.endswith(_DIFFS):
                text = "\n".join(re.findall(r"^(?:---|\+\+\+) .*", text, re.M))
            self.text += f"\n{without_comments(text)}"

    def _file(self, path: Path) -> File | None:
        if self._is_barred(path) or not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        status, is_source = path.stat(), path.name.endswith(SOURCES)
        # Others may read the script, and its owner keeps them from this file.
        is_guarded = self._script.stat().st_mode & ~status.st_mode & stat.S_IROTH and not is_source
        if is_guarded or status.st_size > _MAX_BYTES or len(self.files) >= _MAX_FILES:
            return None
        return File(path.read_bytes(), bool(status.st_mode & stat.S_IXUSR))
