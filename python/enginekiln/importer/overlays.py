"""Imports an overlay: a folder of whole files that are meant to be copied over the package."""

import os
import posixpath
import re
import stat
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.private_files import is_private
from enginekiln.base.reporting import note, warn
from enginekiln.engines.source import File
from enginekiln.importer.change import Change, listing
from enginekiln.importer.ignored_files import backups, is_bytecode
from enginekiln.importer.overlay_places import place_overlay
from enginekiln.importer.paths import reason_to_leave_out
from enginekiln.importer.staleness import another_release_error, signs_of_another_release
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.series import read_patch_bytes

_DOCUMENT = re.compile(r"\.md$|(^|/)(README|LICENSE|NOTICE)[^/]*$")
_MAX_FILES = 20_000


def import_overlay(tree: PatchedTree, folder: Path, force: bool) -> Change:
    """Return the files that the folder replaces or adds, and report those that are left out."""
    overlay = _Overlay(folder)
    contents = {name: file.data for name, file in overlay.files.items()}
    backup_files = backups(contents, lambda _: None)
    contents = {name: data for name, data in contents.items() if name not in backup_files}
    places = place_overlay(tree, folder, contents | dict.fromkeys(overlay.dangling_links, b""))
    files: dict[str, File] = {}
    for name in sorted(places, key=overlay.dangling_links.__contains__):
        if (place := places[name]) in files:
            raise InputError(f"{folder} has two files for {place}. Remove one.")
        file = overlay.files.get(name) or _linked(tree, files, place, folder / name)
        files[place] = _replaced(tree.get(place), file, folder / name)
    written = {place: file.data for place, file in files.items()}
    backup_files += backups(written, lambda path: old.data if (old := tree.get(path)) else None)
    unplaced = [name for name in [*contents, *overlay.dangling_links] if name not in places]
    if documents := [name for name in unplaced if _DOCUMENT.search(name)]:
        note(f"{folder} has documents, which stay out of the patch: {listing(documents)}")
    if beside := [name for name in unplaced if name not in documents]:
        warn(f"{folder} has files outside the package, which are left out: {listing(beside)}")
    if overlay.private:
        names = listing(overlay.private)
        warn(f"{folder} has hidden or private files, which are left out: {names}")
    if backup_files:
        note(f"{folder} has backups, which stay out of the patch: {listing(backup_files)}")
    taken: Files = {place: file for place, file in files.items() if place not in backup_files}
    if not taken:
        raise InputError(
            f"{folder} holds no file of the package. Import its scripts and diffs one by one."
        )
    shipped = {p: file for p, file in taken.items() if not reason_to_leave_out(tree.source, p)}
    signs = signs_of_another_release(tree, shipped)
    if signs.certain and not force:
        raise another_release_error(folder, tree, signs.certain)
    for sign in (signs.certain + signs.likely)[:20]:
        warn(f"{folder} may be made for another release: {sign}")
    return Change(taken)


def _replaced(old: File | None, new: File, path: Path) -> File:
    """Replace a file as `cp` does, keeping its mode. Undo an editor's change to CRLF."""
    if old is None:
        return new
    if b"\r\n" in new.data and b"\r\n" not in old.data and b"\0" not in new.data:
        note(f"{path} has CRLF line ends, and gets LF like the file that it replaces")
        return old._replace(data=new.data.replace(b"\r\n", b"\n"))
    return old._replace(data=new.data)


def _linked(tree: PatchedTree, files: dict[str, File], place: str, link: Path) -> File:
    """Return the file that a dangling link will lead to once it is in the package."""
    target = posixpath.normpath(posixpath.join(posixpath.dirname(place), os.readlink(link)))
    if not (file := files.get(target) or tree.get(target)):
        raise InputError(f"{link} is a link to {os.readlink(link)}, which is not there. Remove it.")
    return file


class _Overlay:
    """Reads a folder's files, following links and leaving out private files."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, File] = {}
        self.dangling_links: list[str] = []  # Their target may exist once they are in the package.
        self.private: list[str] = []
        self._folder, self._real = folder, folder.resolve()
        self._read(folder, (self._real,))

    def _read(self, folder: Path, above: tuple[Path, ...]) -> None:
        for path in sorted(folder.iterdir()):
            name, real = path.relative_to(self._folder).as_posix(), Path(os.path.realpath(path))
            if is_bytecode(name) or path.name == ".git":
                continue
            if path.name.startswith(".") or self._leads_to_a_secret(real):
                self.private.append(name)
                continue
            if path.is_symlink():
                note(f"{path} is a link to {os.readlink(path)}, so the patch has a copy")
            if not os.path.exists(path):
                self.dangling_links.append(name)
            elif path.is_file():
                executable = bool(path.stat().st_mode & stat.S_IXUSR)
                self.files[name] = File(read_patch_bytes(path, str(path)), executable)
            elif path.is_dir() and not any(other.is_relative_to(real) for other in above):
                self._read(path, (*above, real))
            else:
                raise InputError(f"{path} is a device, or a link to a folder above it. Remove it.")
            if len(self.files) > _MAX_FILES:
                raise InputError(
                    f"{self._folder} has over {_MAX_FILES:,} files. Name the overlay alone."
                )

    def _leads_to_a_secret(self, real: Path) -> bool:
        """Say whether a link leads to a private file of the user's, outside the overlay."""
        shared = os.path.commonpath([real, self._real])
        return Path(shared) != self._real and any(map(is_private, real.relative_to(shared).parts))
