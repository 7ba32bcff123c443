"""Runs git so that the user's configuration cannot change a result."""

import os
import subprocess
from pathlib import Path

from enginekiln.base import processes
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode

# Bazel's actions name the pinned git here.
PROGRAM_VARIABLE = "ENGINEKILN_GIT"


def run(
    folder: Path, *arguments: str, stdin: bytes = b"", index: Path | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run git in a folder, with any other `index` than its own. The caller checks the exit code."""
    program = os.environ.get(PROGRAM_VARIABLE)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment |= {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "XDG_CONFIG_HOME": os.devnull,  # Holds the user's attributes and ignore files.
        # If git found a repository in a parent folder, `git apply` would silently skip all files.
        "GIT_DIR": ".git",
        "LC_ALL": "C",
        "GIT_AUTHOR_NAME": "enginekiln",
        "GIT_AUTHOR_EMAIL": "",
        "GIT_COMMITTER_NAME": "enginekiln",
        "GIT_COMMITTER_EMAIL": "",
    }
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    if program:  # For some steps, git runs the git that is on PATH.
        folders = (os.path.dirname(os.path.abspath(program)), os.environ.get("PATH", os.defpath))
        environment["PATH"] = os.pathsep.join(folders)
    try:
        command = [os.path.abspath(program) if program else "git", *arguments]
        return processes.run(command, cwd=folder, env=environment, stdin=stdin)
    except FileNotFoundError:
        raise InputError("git applies the patches, and it is not on PATH. Install it.") from None


def output(folder: Path, *arguments: str, stdin: bytes = b"", index: Path | None = None) -> bytes:
    """Run git in a folder and return its standard output, or raise with git's message."""
    result = run(folder, *arguments, stdin=stdin, index=index)
    if result.returncode:
        raise InputError(f"git failed in {folder}: {decode(result.stderr).strip()}")
    return result.stdout


def text(folder: Path, *arguments: str) -> str:
    return decode(output(folder, *arguments)).strip()


def create(folder: Path) -> None:
    """Create a repository that stores every file byte for byte, whatever its attributes say."""
    output(folder, "init", "--quiet", "--template=")
    with (folder / ".git/config").open("a") as settings:
        settings.write("[core]\nautocrlf = false\n[gc]\nauto = 0\n[maintenance]\nauto = false\n")
    (folder / ".git/info").mkdir(exist_ok=True)
    attributes = "* -text -filter -ident -working-tree-encoding !diff !merge\n*.py diff=python\n"
    (folder / ".git/info/attributes").write_text(attributes)
