"""Finds bubblewrap, and tests which of its options this machine allows."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence

from enginekiln.base.errors import InputError
from enginekiln.base.folders import lock_path
from enginekiln.fetch.toolchains import installed

PROGRAM_VARIABLE = "ENGINEKILN_BWRAP"


class NoSandboxError(Exception):
    """No set of options works on this machine. The message is bubblewrap's last complaint."""


def find_bubblewrap() -> str:
    """Return the path of bwrap. Prefer the system's: some distributions trust only that one."""
    if program := os.environ.get(PROGRAM_VARIABLE) or shutil.which("bwrap"):
        return os.path.abspath(program)
    if not lock_path("bubblewrap").exists():
        raise InputError("the sandbox needs bwrap. Install your distribution's bubblewrap package.")
    return str(installed("bubblewrap") / "bin/bwrap")


def first_working(start: list[str], choices: Iterable[Sequence[str]], *probe: str) -> list[str]:
    """Return the first choice of options with which `start + options + probe` exits with 0."""
    for options in choices:
        try:
            subprocess.run([*start, *options, *probe], capture_output=True, text=True, check=True)
            return list(options)
        except subprocess.CalledProcessError as error:
            complaint = error.stderr.strip()
        except OSError as error:
            complaint = str(error)
    raise NoSandboxError(complaint)
