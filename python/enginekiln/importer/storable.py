"""Says what an import may store in the user's repository, whichever kind of input it reads."""

import posixpath
import re
from collections.abc import Collection, Mapping

from enginekiln.base.errors import InputError
from enginekiln.base.private_files import is_private, secret_in_file
from enginekiln.base.reporting import warn
from enginekiln.base.size import format_size
from enginekiln.patches.patching import Files, PatchedTree

# More than this is data, such as a model or a cache. A step is an instruction, a layer or a mount.
MAX_FILE_BYTES, _MAX_STEP_BYTES, MAX_STEP_FILES = 10**7, 5 * 10**7, 2000
NAMED_LIKE_A_SECRET = "hidden, or named like a secret"
_TOKENIZER_FILE = re.compile(r"(special_tokens_map|added_tokens)\.json")


def too_large(sizes: Mapping[str, int], named: Collection[str] = ()) -> dict[str, str]:
    """Give the reason for each of a step's files that is too much for a repository.

    The `named` ones, which settings or patches refer to, are judged only by their own size.
    """
    reasons = {
        path: f"its {format_size(size)} are too much for a repository"
        for path, size in sizes.items()
        if size > MAX_FILE_BYTES
    }
    rest = [path for path in sizes if path not in reasons]
    total = sum(sizes[path] for path in rest)
    if total > _MAX_STEP_BYTES or len(rest) > MAX_STEP_FILES:
        why = f"its step adds {len(rest)} files of {format_size(total)}, too much for a repository"
        reasons |= {path: why for path in rest if path not in named}
    return reasons


def has_private_name(path: str) -> bool:
    """Say whether a file is hidden or named like a secret, and is not one of a tokenizer's."""
    name = posixpath.basename(path)
    return is_private(name) and not _TOKENIZER_FILE.fullmatch(name)


def added_secret(path: str, old: bytes | None, new: bytes | None) -> str:
    """Look for a secret in the lines that an edit adds, because upstream's have made-up ones."""
    known = set((old or b"").splitlines())
    added = (line for line in (new or b"").splitlines() if line not in known)
    return secret_in_file(f"/{path}", b"\n".join(added))


def refuse_added_secrets(tree: PatchedTree, after: Files, source: object, force: bool) -> None:
    """Refuse edits that would put a secret into a patch. With `force`, only warn."""
    for path, new in after.items():
        old = tree.get(path)
        if secret := added_secret(path, old.data if old else None, new.data if new else None):
            cause = f"what {source} adds to {path} {secret}, which a patch would store"
            if not force:
                fix = "Read it from a variable instead. If it is no secret, add --force"
                raise InputError(f"{cause}. {fix}.")
            warn(cause)
