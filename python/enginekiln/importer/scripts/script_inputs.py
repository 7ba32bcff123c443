"""Chooses which of the user's files a patch script may read inside its sandbox.

A script gets the source files in its own folder, and the files that it or its helpers name.
Secrets, files that git ignores, and the rest of the machine stay out of its sight.
"""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import git
from enginekiln.base.private_files import SOURCE_SUFFIXES, is_private
from enginekiln.base.text import decode
from enginekiln.engines.source import File
from enginekiln.importer.ignored_files import is_bytecode
from enginekiln.importer.scripts import renamed_files

PROGRAMS, DIFFS = (".py", ".sh", ".bash"), (".patch", ".diff")
# Code that reaches for a folder above the script's own.
_CLIMBS = re.compile(r"(?<!\.)\.\.(?!\.)|\./\w+/|\.parents\b|parent\.parent|dirname[^\n]*dirname")
_FOR_GIT = (".gitignore", ".gitkeep", ".gitattributes")
_LEVELS_WITHOUT_GIT = 3
_MAX_FILES, _MAX_BYTES = 5000, 4 << 20


class ScriptInputs(NamedTuple):
    """A script and its files. Each path starts with the name of the highest folder searched."""

    script: str
    files: dict[str, File]
    text: str  # The script's arguments and code, and the code of the scripts and diffs it names.
    withheld: list[str]  # The files that it names, or whose folder it names, but does not get.
    in_repository: bool
    renamed: dict[str, str]  # Files that the repository's Dockerfiles rename, by their new path.


def without_comments(text: str) -> str:
    return re.sub(r"^[ \t]*#.*", "", text, flags=re.M)


def searchable_text(name: str, text: str) -> str:
    """Return the part of a file that may name other files: a diff's headers, or a script's code."""
    if name.endswith(DIFFS):
        return "\n".join(re.findall(r"^(?:---|\+\+\+) .*", text, re.M))
    return without_comments(text)


def find_script_inputs(script: Path, text: str, arguments: str) -> ScriptInputs:
    """Collect the files that a script may read. `text` is its code."""
    search = _Search(script, f"{arguments}\n{without_comments(text)}")
    while search.search_once():
        pass
    start = search.folders[-1]

    def name(path: Path) -> str:
        return f"{start.name or 'root'}/{path.relative_to(start).as_posix()}"

    return ScriptInputs(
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
    """Say whether a folder holds unrelated files, as a home folder and /tmp do."""
    return _holds_home(folder) or bool(folder.stat().st_mode & stat.S_ISVTX)


def folders_up_from(start: Path) -> list[Path]:
    """List `start` and its parents, up to a repository's root and never into a shared folder."""
    folders = [start]
    for folder in start.parents:
        if _is_shared(folder) or (folders[-1] / ".git").exists():
            break
        folders.append(folder)
    return folders


def _git_files(repository: Path, *options: str) -> set[Path]:
    """Return the paths that `git ls-files` lists with these options."""
    # A repository's settings could otherwise name a program for git to run.
    result = git.run(repository, "-c", "core.fsmonitor=false", "ls-files", "-z", *options)
    return {repository / name for name in decode(result.stdout).split("\0") if name}


class _Search:
    """Follows the names in a script's text to files, and then the names in those files."""

    def __init__(self, script: Path, text: str) -> None:
        self.text, self._script = text, script
        self.files = {script: File(script.read_bytes(), executable=True)}
        self.withheld: set[Path] = set()
        self.tracked: set[Path] = set()  # The files that git tracks in the script's repository.
        self._ignored: set[Path] = set()
        self._searched = {script}  # The files whose text is in `self.text`.
        self._words: set[str] = set()
        start = script.parent
        # The folders to search, from the script's own upwards.
        self.folders = [start] if _is_shared(start) else folders_up_from(start)
        if ((top := self.folders[-1]) / ".git").exists() and not _is_shared(top):
            ignored = _git_files(top, "--others", "--ignored", "--exclude-standard", "--directory")
            if ignored.isdisjoint([script, *script.parents]):
                self.tracked, self._ignored = _git_files(top), ignored
        if not self.tracked:
            del self.folders[_LEVELS_WITHOUT_GIT + 1 :]
        self.renamed: dict[str, Path] = {}
        self._renamings = renamed_files.renamings(self.tracked)

    def search_once(self) -> bool:
        """Search once. Say whether that found more scripts or diffs, which may name more files."""
        known = len(self._searched)
        self._words = {w for word in (r"[\w.+-]+", r"\w+") for w in re.findall(word, self.text)}
        climbs = self.tracked or _CLIMBS.search(self.text)
        for folder in self.folders if climbs else self.folders[:1]:
            for path, is_reached in self._walk(folder, True, ()):
                self._consider(path, folder, is_reached)
        for target in self._renamings.keys() & set(re.findall(r"/[\w.+@/-]+", self.text)):
            if file := renamed_files.nearest(self._renamings[target], self.tracked, self._script):
                self.renamed[target] = file
                self._take(file, is_allowed=True, is_wanted=True, is_named=True)
        return len(self._searched) > known

    def _is_named(self, path: Path) -> bool:
        return path.name in self._words or (path.suffix == ".py" and path.stem in self._words)

    def _walk(
        self, folder: Path, is_reached: bool, passed: tuple[Path, ...]
    ) -> Iterator[tuple[Path, bool]]:
        """Yield each file, and whether the script names every folder on the way to it."""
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
        """Say whether a path, or what it links to, is private, ignored or out of bounds."""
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
        """Count the folders below the highest one that a path shares with the script."""
        shared = next(at for at, folder in enumerate(self.folders) if path.is_relative_to(folder))
        return len(self.folders) - 1 - shared

    def _consider(self, path: Path, start: Path, is_reached: bool) -> None:
        """Decide whether the script wants a file under the folder `start`, and may have it."""
        is_source = path.name.endswith(SOURCE_SUFFIXES)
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
            # Git does not show that this file belongs with the script, so the script must name it.
            is_named = is_reached and self._is_named(path)
            is_wanted = is_named or f"./{path.relative_to(start).parts[0]}" in self.text
            is_allowed = is_source and is_wanted
        self._take(path, is_allowed, is_wanted, is_named)

    def _take(self, path: Path, is_allowed: bool, is_wanted: bool, is_named: bool) -> None:
        """Add a file to the inputs or, if it is wanted but not allowed, to those withheld."""
        if path not in self.files and is_allowed and (file := self._read_if_allowed(path)):
            self.files[path] = file
        if path not in self.files:
            self.withheld.update([path] if is_wanted else [])
        elif is_named and path not in self._searched and path.name.endswith(PROGRAMS + DIFFS):
            self._searched.add(path)
            self.text += f"\n{searchable_text(path.name, decode(self.files[path].data))}"

    def _read_if_allowed(self, path: Path) -> File | None:
        """Read a file, or return None if it is private, too large, or one too many."""
        if self._is_barred(path) or not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        status, is_source = path.stat(), path.name.endswith(SOURCE_SUFFIXES)
        # A file is private if others may read the script, but may not read this file.
        is_guarded = self._script.stat().st_mode & ~status.st_mode & stat.S_IROTH and not is_source
        if is_guarded or status.st_size > _MAX_BYTES or len(self.files) >= _MAX_FILES:
            return None
        return File(path.read_bytes(), bool(status.st_mode & stat.S_IXUSR))
