"""The step that works out beforehand what an engine would at its first start.

It takes minutes, so it imports next to nothing, and no other edit to enginekiln repeats it.
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from enginekiln.base.errors import InputError

INDEX = "index.json"


def collect(*, collector: str, wheels: Sequence[Path], python: Path, out: Path) -> None:
    """Run the script `collector`, a path in enginekiln, on an engine and its runtime."""
    package = Path(__file__).parents[2]
    command: list[str | Path] = [python / "bin/python3.12", "-ISB", "-Wignore", package / collector]
    command += [package / "fetch/unpacking.py", out / INDEX, *wheels]
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise InputError(done.stderr.rpartition("error: ")[2].strip())
