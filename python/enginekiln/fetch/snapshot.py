"""Packs files as a reproducible zip: the same files always give the same bytes and hash."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from enginekiln.base.errors import InputError

_SKIPPED = (".git", "__pycache__")


def files_in(
    root: Path, entries: Iterable[Path], broken: list[Path] | None = None
) -> dict[str, Path]:
    """Return the files at or below `entries`, by their paths relative to `root`.

    Links are followed. Those that lead outside `root`, or nowhere, are added to `broken` instead.
    Virtual environments and .git are skipped.
    """
    real_root = root.resolve()

    def walk(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        target = Path(os.path.realpath(path))
        if target in ancestors or path.name in _SKIPPED:
            return
        if not (target.is_relative_to(real_root) and target.exists()):
            if broken is not None and path.is_symlink():
                broken.append(path)
        elif target.is_file():
            yield path
        elif target.is_dir() and not (path / "pyvenv.cfg").exists():
            for child in path.iterdir():
                yield from walk(child, (*ancestors, target))

    return {
        str(path.relative_to(root)): path for entry in entries for path in walk(entry, (real_root,))
    }


def write(out: Path, files: Mapping[str, Path | bytes]) -> None:
    """Write the zip uncompressed, because versions of zlib compress to different bytes."""
    with zipfile.ZipFile(out, "w") as archive:
        for name, file in sorted(files.items()):
            if not name.isprintable() or "\\" in name:
                raise InputError(f"no wheel can hold a file named {name!r}. Rename or remove it.")
            is_program = isinstance(file, Path) and file.stat().st_mode & 0o100
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if is_program else 0o100644) << 16
            archive.writestr(entry, file.read_bytes() if isinstance(file, Path) else file)
