"""Locates the offline folder, which takes the place of the network, and explains what it lacks.

`enginekiln download` fills that folder. It has the layout of Bazel's repository cache.
"""

import os
import shlex
from pathlib import Path

from enginekiln.base.errors import InputError

VARIABLE = "ENGINEKILN_OFFLINE"
# While `download` runs with an empty cache, this names the usual one, to save downloading again.
REUSE_VARIABLE = "ENGINEKILN_REUSE_DOWNLOADS"
FILES = "content_addressable/sha256"


def path_in(repository: Path, sha256: str) -> Path:
    """Return a file's place in a folder with the layout of Bazel's repository cache."""
    return repository / FILES / sha256 / "file"


def files_in(repository: Path) -> list[Path]:
    return sorted(repository.glob(str(path_in(Path(), "*"))))


def folder() -> Path | None:
    """Return the offline folder, or None if the network may be used."""
    if not (named := os.environ.get(VARIABLE)):
        return None
    if not Path(named, FILES).is_dir():
        raise InputError(
            f"{VARIABLE} is {named}, which is not a folder that `enginekiln download` has filled. "
            "Set it to the absolute path of one, or unset it."
        )
    return Path(named).absolute()


def copy_of(sha256: str) -> Path | None:
    """Find a file in the offline folder or, during `download`, in the user's usual cache.

    Its content is not checked.
    """
    source = folder() or os.environ.get(REUSE_VARIABLE)
    return copy if source and (copy := path_in(Path(source), sha256)).is_file() else None


def all_copies() -> list[Path]:
    return files_in(offline) if (offline := folder()) else []


def refuse_download(what: str, *arguments: str, is_damaged: bool = False) -> None:
    """Fail if there is an offline folder. `arguments` make `download` add `what` to it."""
    if offline := folder():
        command = shlex.join(["enginekiln", "download", "-o", str(offline), *arguments])
        fault = "has a damaged copy of" if is_damaged else "lacks"
        raise InputError(
            f"the offline folder {offline} {fault} {what}. Add it on a machine with a network:\n"
            f"  {command}\nGiven Bazel's targets, that command adds all that they need."
        )
