"""Pulls from and pushes to image registries with crane, which uses Docker's and Podman's logins."""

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


def is_a_name(reference: str) -> bool:
    return bool(_REFERENCE.fullmatch(reference))


def parse(reference: str) -> re.Match[str]:
    """Split an image's name into the groups `repository`, `tag` and `digest`."""
    if not (parts := _REFERENCE.fullmatch(reference)):
        shown = re.sub(r"^.*@(?!sha256:)", "", reference)  # Without a login.
        raise UsageError(
            f"there is no layout or archive {shown}, and no registry has such a name. Write one "
            "like registry.example/team/vllm:v1, and log in with `docker login`."
        )
    return parts


def get(
    kind: str, reference: str, find_program: FindProgram, out: IO[bytes] | None = None
) -> bytes:
    """Download a "manifest" or a "blob". Write it to `out` if that is given, or else return it."""
    what = "image" if kind == "manifest" else kind
    return _run([find_program("crane"), kind, reference], f"get the {what} {reference}", out)


def push(layout: Path, reference: str, find_program: FindProgram) -> None:
    """Upload an OCI layout. Only the blobs that the registry lacks are sent."""
    _run([find_program("crane"), "push", layout.absolute(), reference], f"push to {reference}")


def _run(command: list[str | Path], action: str, out: IO[bytes] | None = None) -> bytes:
    pipe = subprocess.PIPE
    result = subprocess.run(command, stdout=out or pipe, stderr=pipe, check=False)
    if result.returncode:
        cause = decode(result.stderr).rpartition("Error: ")[2].strip()
        raise InputError(
            f"cannot {action}: {cause}\nCheck the name, the network and your `docker login`."
        )
    return result.stdout
