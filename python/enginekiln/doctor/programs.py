"""Puts a question to one of the host's programs."""

import subprocess
from collections.abc import Mapping
from typing import NamedTuple

_SECONDS = 20


class Answer(NamedTuple):
    output: str = ""
    failure: str | None = None  # One line.


def ask(command: list[str], variables: Mapping[str, str], text: str = "") -> Answer:
    try:
        result = subprocess.run(
            command,
            input=text,
            env=variables,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except OSError as error:
        return Answer(failure=error.strerror)
    except subprocess.TimeoutExpired:
        return Answer(failure=f"no answer in {_SECONDS} s")
    if not result.returncode:
        return Answer(result.stdout)
    lines = result.stderr.strip().splitlines() or [f"exit code {result.returncode}"]
    return Answer(failure=next((line for line in lines if "error" in line), lines[0]))
