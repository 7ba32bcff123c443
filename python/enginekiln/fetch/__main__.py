"""Downloads pinned files for Bazel's repository rules.

Usage: python -m enginekiln.fetch REQUEST ANSWER LOCK_NAME WORKSPACE

REQUEST is a lock that lists the pins. ANSWER receives the file: URL of each download, one a line.
"""

import os
import sys
from pathlib import Path

from enginekiln.base.errors import exit_code_of
from enginekiln.fetch import bootstrap, store
from enginekiln.fetch.origins import anchored, origin_of
from enginekiln.fetch.pin import read_lock


def main(request: str, answer: str, lock_name: str, workspace: str) -> None:
    pins = [anchored(pin, Path(workspace)) for pin in read_lock(Path(request), lock_name)]
    if not all(origin_of(pin).is_local or store.has(pin.sha256) for pin in pins):
        bootstrap.load_libraries()
    Path(answer).write_text("".join(f"{p.resolve().as_uri()}\n" for p in store.fetch_all(pins)))


code = exit_code_of(lambda: main(*sys.argv[1:]))
sys.stderr.flush()
os._exit(code)  # rattler's threads sometimes crash a normal exit.
