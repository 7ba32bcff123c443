"""The files beside a script that it may read. The rest of its folder stays out of sight."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_CODE = (".py", ".sh", ".bash", ".patch", ".diff", ".cu", ".cuh", ".cpp", ".h", ".hpp", ".jinja")
_MAX_FILES, _MAX_BYTES = 5000, 4 << 20


def belongings(script: Path, words: str) -> dict[str, bytes]:
    """The source files of its folder, and the subfolders and other files that it names.

    In a home folder, only the source files that it names. `words` are its arguments.
    """
    folder = script.parent
    is_home = Path.home().resolve().is_relative_to(folder.resolve())
    files = {script.name: script.read_bytes()}
    text = f"{words} {files[script.name].decode(errors='replace')}"
    named = set(re.findall(r"[\w.+-]+", text)) | set(re.findall(r"\w+", text))
    for entry in sorted(folder.iterdir()):
        is_named = entry.name in named or (entry.suffix == ".py" and entry.stem in named)
        is_code = entry.name.endswith(_CODE)
        if entry.name.startswith(".") or entry.is_symlink():
            continue
        if entry.is_dir():
            wanted = (
                is_named
                and not is_home
                and not Path.home().resolve().is_relative_to(entry.resolve())
            )
        else:
            wanted = (
                is_code and is_named
                if is_home
                else is_code or (is_named and entry.suffix == ".json")
            )
        for path in _files_of(entry) if wanted else ():
            if (
                len(files) < _MAX_FILES
                and path.stat().st_size <= _MAX_BYTES
                and os.access(path, os.R_OK)
            ):
                files.setdefault(path.relative_to(folder).as_posix(), path.read_bytes())
    return files


def _files_of(entry: Path) -> Iterator[Path]:
    if entry.is_file():
        yield entry
    for parent, folders, names in os.walk(entry):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.name.endswith((*_CODE, ".json")) and path.is_file() and not path.is_symlink():
                yield path
