"""Packs files on disk as a zip whose bytes depend on nothing else, so that a hash can pin them."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from enginekiln.base.errors import InputError

_NEVER_SOURCES = (".git", "__pycache__")


def files_in(root: Path, entries: Iterable[Path]) -> dict[str, Path]:
    """By their names below `root`. A link counts as what it leads to, unless that is outside."""
    real = root.resolve()

    def walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(real) or target in above or path.name in _NEVER_SOURCES:
            return
        if target.is_file():
            yield path
        elif target.is_dir() and not (path / "pyvenv.cfg").exists():
            for child in path.iterdir():
                yield from walk(child, (*above, target))

    return {str(path.relative_to(root)): path for entry in entries for path in walk(entry, (real,))}


def write(out: Path, files: Mapping[str, Path | bytes]) -> None:
    """Uncompressed, as each zlib compresses in its own way."""
    with zipfile.ZipFile(out, "w") as archive:
        for name, file in sorted(files.items()):
            if not name.isprintable() or "\\" in name:
                raise InputError(f"no wheel can hold a file named {name!r}. Rename or remove it.")
            is_program = isinstance(file, Path) and file.stat().st_mode & 0o100
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if is_program else 0o100644) << 16
            archive.writestr(entry, file.read_bytes() if isinstance(file, Path) else file)
