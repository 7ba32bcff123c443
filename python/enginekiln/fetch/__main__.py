"""For Bazel's repository rules: fetches the pins given as JSON, and prints their paths."""

import os
import sys
from pathlib import Path

from enginekiln.base import document
from enginekiln.base.errors import exit_code_of
from enginekiln.fetch.origins import anchored
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.store import fetch_all


def main(request: Path, answer: Path, source: str, workspace: Path) -> None:
    pins = document.parse(
        request.read_bytes(), source, lambda lock: list(map(Pin.from_fields, lock["packages"]))
    )
    pins = [anchored(pin, workspace) for pin in pins]
    answer.write_text("".join(f"{path.resolve().as_uri()}\n" for path in fetch_all(pins)))


request, answer, source, workspace = sys.argv[1:]
code = exit_code_of(lambda: main(Path(request), Path(answer), source, Path(workspace)))
sys.stderr.flush()
os._exit(code)  # rattler's threads sometimes crash a normal exit.
