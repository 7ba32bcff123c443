"""Runs git so that the user's configuration cannot change a result."""

import os
import subprocess
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.locking import held_descriptors
from enginekiln.base.text import decode

# Bazel's actions name the pinned git here.
PROGRAM_VARIABLE = "ENGINEKILN_GIT"


def run(folder: Path, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    program = os.environ.get(PROGRAM_VARIABLE)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment |= {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "XDG_CONFIG_HOME": os.devnull,  # Holds the user's attributes and ignore files.
        # In a repository further up, `git apply` would skip every file and report success.
        "GIT_DIR": ".git",
        "LC_ALL": "C",
        "GIT_AUTHOR_NAME": "enginekiln",
        "GIT_AUTHOR_EMAIL": "",
        "GIT_COMMITTER_NAME": "enginekiln",
        "GIT_COMMITTER_EMAIL": "",
    }
    if program:  # Git starts itself for some steps.
        folders = (os.path.dirname(os.path.abspath(program)), os.environ.get("PATH", os.defpath))
        environment["PATH"] = os.pathsep.join(folders)
    try:
        return subprocess.run(
            [os.path.abspath(program) if program else "git", *arguments],
            cwd=folder,
            env=environment,
            input=stdin,
            capture_output=True,
            check=False,
            pass_fds=held_descriptors(),
        )
    except FileNotFoundError:
        raise InputError("git applies the patches, and it is not on PATH. Install it.") from None


def output(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    result = run(folder, *arguments, stdin=stdin)
    if result.returncode:
        raise InputError(f"git failed in {folder}: {decode(result.stderr).strip()}")
    return result.stdout


def text(folder: Path, *arguments: str) -> str:
    return decode(output(folder, *arguments)).strip()


def create(folder: Path) -> None:
    """A repository that keeps every byte as it is, whatever the user's settings."""
    output(folder, "init", "--quiet", "--template=")
    for key, value in {
        "core.autocrlf": "false",
        "gc.auto": "0",
        "maintenance.auto": "false",
    }.items():
        output(folder, "config", key, value)
    (folder / ".git/info").mkdir(exist_ok=True)
    attributes = "* -text -filter -ident -working-tree-encoding !diff !merge\n*.py diff=python\n"
    (folder / ".git/info/attributes").write_text(attributes)
