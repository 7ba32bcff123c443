"""Reads images from Docker's and Podman's own stores, with those programs."""

import re
import shutil
import subprocess
from pathlib import Path

from enginekiln.base import processes
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode

# The program of each store, by the prefix that skopeo and Podman use for that store.
_PROGRAMS = {"docker-daemon": "docker", "containers-storage": "podman"}


def is_in_a_store(reference: str) -> bool:
    return reference.partition(":")[0] in _PROGRAMS


def found_in_stores(name: str) -> str | None:
    """Return the reference of the image with this name in a store, if a store has one."""
    installed = (prefix for prefix, program in _PROGRAMS.items() if shutil.which(program))
    answers = {f"{prefix}:{name}": _inspect(f"{prefix}:{name}") for prefix in installed}
    ids = {reference: _id_in(each) for reference, each in answers.items() if not each.returncode}
    if len(set(ids.values())) > 1:
        choices = " or ".join(f"oci:{reference}" for reference in ids)
        raise InputError(f"Docker and Podman each have an image {name}. Name one as {choices}.")
    return next(iter(ids), None)


def image_id(reference: str) -> str:
    """Return the id that the store gives the image, which changes whenever the image does."""
    return _id_in(_checked(reference, _inspect(reference)))


def save(reference: str, found_id: str, archive: Path) -> None:
    """Write the image with this id as an archive."""
    command = [_program(reference), "save", "--output", str(archive), found_id]
    _checked(reference, processes.run(command))


def _program(reference: str) -> str:
    if not shutil.which(program := _PROGRAMS[reference.partition(":")[0]]):
        raise InputError(f"{reference} is read with `{program}`, which is not on PATH. Install it.")
    return program


def _inspect(reference: str) -> subprocess.CompletedProcess[bytes]:
    words = ["image", "inspect", "--format", "{{.Id}}", "--", reference.partition(":")[2]]
    return processes.run([_program(reference), *words])


def _id_in(result: subprocess.CompletedProcess[bytes]) -> str:
    return "".join(re.findall(r"[0-9a-f]{64}", decode(result.stdout))[:1])


def _checked(
    reference: str, result: subprocess.CompletedProcess[bytes]
) -> subprocess.CompletedProcess[bytes]:
    if result.returncode:
        raise InputError(
            f"cannot read the image {reference}: {decode(result.stderr).strip()}\n"
            f"Check that `{_program(reference)} images` lists it."
        )
    return result
