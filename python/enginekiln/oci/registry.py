"""Registries, through crane, which also knows Docker's and Podman's logins."""

import re
import subprocess
from pathlib import Path
from typing import IO

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.processes import FindProgram
from enginekiln.base.text import decode

_REFERENCE = re.compile(
    r"(?P<repository>(\w[\w.-]*(:\d+)?/)?[a-z0-9][a-z0-9._/-]*)(:(?P<tag>\w[\w.-]*))?"
    r"(@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.A,
)


def parse(reference: str) -> re.Match[str]:
    if not (parts := _REFERENCE.fullmatch(reference)):
        shown = re.sub(r"^.*@(?!sha256:)", "", reference)  # Without a login.
        raise UsageError(
            f"there is no layout or archive {shown}, and no registry has such a name. Write one "
            "like registry.example/team/vllm:v1, and log in with `docker login`."
        )
    return parts


def _crane(
    find_program: FindProgram,
    doing: str,
    *words: str | Path,
    out: IO[bytes] | None = None,
) -> bytes:
    done = subprocess.run(
        [find_program("crane"), *words],
        stdout=out or subprocess.PIPE,
        stderr=subprocess.PIPE,
        check=False,
    )
    if done.returncode:
        cause = decode(done.stderr).rpartition("Error: ")[2].strip()
        raise InputError(
            f"cannot {doing}: {cause}\nCheck the name, the network and your `docker login`."
        )
    return done.stdout


def manifest(reference: str, find_program: FindProgram) -> bytes:
    return _crane(find_program, f"get the image {reference}", "manifest", reference)


def download(reference: str, path: Path, find_program: FindProgram) -> None:
    with path.open("wb") as out:
        _crane(find_program, f"get the blob {reference}", "blob", reference, out=out)


def push(layout: Path, reference: str, find_program: FindProgram) -> None:
    """Sends only the blobs that the registry lacks."""
    _crane(find_program, f"push to {reference}", "push", layout.absolute(), reference)
