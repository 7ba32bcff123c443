"""Recognises the files that an import must keep out of a patch: backups and bytecode."""

import re
from collections.abc import Callable, Iterator, Mapping

from enginekiln.base.text import encode

_BACKUP = re.compile(r"~|[._-](orig(inal)?|bak|backup|old|saved?|swp|tmp|rej)(?![a-z])")
_BACKUP_FOLDER = re.compile(
    r"(?i)(?<![a-z])(orig(inal)?s?|bak|backups?|old|saved?|pristine|unpatched)(?![a-z])"
)


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"/{path}/"


def backups(written: Mapping[str, bytes], before: Callable[[str], bytes | None]) -> list[str]:
    """List the new files in `written` that are backups, and that no edited file refers to.

    `before` returns a path's content before the change, or None if there was no such file.
    """

    def is_in_backup_folder(path: str) -> bool:
        """Say whether the file is a copy of another, in a folder with a name like `orig`."""
        parts = path.split("/")
        for at in (at for at, name in enumerate(parts[:-1]) if _BACKUP_FOLDER.search(name)):
            tails = [parts[start:] for start in range(at + 1, len(parts))]
            originals = ["/".join([*top, *tail]) for tail in tails for top in (parts[:at], [])]
            if written[path] in map(before, [*originals, *written]):
                name = re.escape(parts[at])
                use = rf"[./]{name}\b|\b{name}[./]\w|(import|from) +{name}\b"
                others = (p for p in edited if parts[at] not in p.split("/"))
                return not any(re.search(encode(use), written[p]) for p in others)
        return False

    def has_backup_name(path: str) -> bool:
        """Say whether the file's name extends another's, as `x.py.bak` does."""
        for original, name, suffix in _shorter_paths(path):
            old = before(original)
            if old is None and original not in written:
                continue
            is_copy = path == original + suffix and original in written and written[path] == old
            if is_copy or _BACKUP.search(suffix):
                mention = re.compile(encode(rf"(?<![\w.]){re.escape(name)}\b"))
                return not any(mention.search(written[p]) for p in edited if p != path)
        return False

    edited = [path for path in written if not _BACKUP.search(path) or before(path) is not None]
    new = (path for path in written if before(path) is None)
    return [path for path in new if has_backup_name(path) or is_in_backup_folder(path)]


def _shorter_paths(path: str) -> Iterator[tuple[str, str, str]]:
    """Yield each shorter path that `path` extends, with the longer name and its suffix.

    For `a.bak/x.py`, one result is `a/x.py`, `a.bak` and `.bak`.
    """
    parts = path.split("/")
    for at, name in enumerate(parts):
        for cut in re.finditer(r"(?<=.)[._~-]", name):
            shorter = [*parts[:at], name[: cut.start()], *parts[at + 1 :]]
            yield "/".join(shorter), name, name[cut.start() :]
