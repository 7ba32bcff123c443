"""Runs a compiler or another tool of this machine, to see whether it works."""

import subprocess
from typing import NamedTuple

_TIMEOUT_SECONDS = 20


class Answer(NamedTuple):
    output: str = ""
    failure: str | None = None  # One line that says why the tool failed.


def probe(command: list[str], stdin: str = "") -> Answer:
    """Run a command with a time limit, and return its output or the reason for its failure."""
    try:
        output = subprocess.check_output(
            command, input=stdin, stderr=subprocess.PIPE, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except OSError as error:
        return Answer(failure=error.strerror)
    except subprocess.TimeoutExpired:
        return Answer(failure=f"no answer in {_TIMEOUT_SECONDS} s")
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [f"exit code {error.returncode}"]
        return Answer(failure=next((line for line in lines if "error" in line), lines[0]))
    return Answer(output)
