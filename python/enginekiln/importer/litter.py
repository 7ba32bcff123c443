"""What lies among a patch's files and is no part of it: backups, bytecode and secrets."""

import re
from collections.abc import Callable, Iterator, Mapping

SOURCES = (
    *(".py", ".pyi", ".pth", ".sh", ".bash", ".patch", ".diff", ".jinja"),
    *(".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl"),
)
_BACKUP = re.compile(r"~|[._-](orig(inal)?|bak|backup|old|saved?|swp|tmp|rej)(?![a-z])")
_BACKUP_FOLDER = re.compile(
    r"(?i)(?<![a-z])(orig(inal)?s?|bak|backups?|old|saved?|pristine|unpatched)(?![a-z])"
)
_SECRET = r"secrets?|credentials?|passw(or)?ds?|tokens?|(api|access|private)[_-]?keys?|netrc"
_KEY_FILE = re.compile(r"^\.|^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx|kdbx)$")


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"/{path}/"


def is_private(name: str) -> bool:
    """Hidden, or named like a secret. Source files are often about tokens, so less counts there."""
    name = name.lower()
    secret = rf"^(\w+_token|{_SECRET})\.sh$|^({_SECRET})\.py$"
    if not name.endswith(SOURCES):
        secret = rf"(?<![a-z])({_SECRET})(?![a-z])"
    return bool(_KEY_FILE.search(name) or re.search(secret, name))


def backups(written: Mapping[str, bytes], before: Callable[[str], bytes | None]) -> list[str]:
    """The new files that are named after another or put aside, and that no written file names."""

    def is_put_aside(path: str) -> bool:
        parts = path.split("/")
        for at in (at for at, name in enumerate(parts[:-1]) if _BACKUP_FOLDER.search(name)):
            tails = [parts[start:] for start in range(at + 1, len(parts))]
            originals = ["/".join([*top, *tail]) for tail in tails for top in (parts[:at], [])]
            if written[path] in map(before, [*originals, *written]):
                name = re.escape(parts[at])
                use = rf"[./]{name}\b|\b{name}[./]\w|(import|from) +{name}\b".encode(
                    errors="replace"
                )
                others = (p for p in edited if parts[at] not in p.split("/"))
                return not any(re.search(use, written[p]) for p in others)
        return False

    def is_backup(path: str) -> bool:
        for original, name, ending in _namings(path):
            old = before(original)
            if old is None and original not in written:
                continue
            is_copy = path == original + ending and original in written and written[path] == old
            if is_copy or _BACKUP.search(ending):
                mention = re.compile(rf"(?<![\w.]){re.escape(name)}\b".encode(errors="replace"))
                return not any(mention.search(written[p]) for p in edited if p != path)
        return False

    edited = [path for path in written if not _BACKUP.search(path) or before(path) is not None]
    new = (path for path in written if before(path) is None)
    return [path for path in new if is_backup(path) or is_put_aside(path)]


def _namings(path: str) -> Iterator[tuple[str, str, str]]:
    """Each path that this one extends, as `a/x.py` in `a.bak/x.py`; the longer name; its ending."""
    parts = path.split("/")
    for at, name in enumerate(parts):
        for cut in re.finditer(r"(?<=.)[._~-]", name):
            shorter = [*parts[:at], name[: cut.start()], *parts[at + 1 :]]
            yield "/".join(shorter), name, name[cut.start() :]
