"""Runs git so that the user's configuration cannot change a result."""

import os
import subprocess
from pathlib import Path

from enginekiln.errors import InputError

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
        "GIT_CEILING_DIRECTORIES": str(folder.resolve().parent),
        "LC_ALL": "C",
    }
    try:
        return subprocess.run(
            [os.path.abspath(program) if program else "git", *arguments],
            cwd=folder,
            env=environment,
            input=stdin,
            capture_output=True,
            check=False,
        )
    except FileNotFoundError:
        raise InputError("git applies the patches, and it is not on PATH. Install it.") from None
