"""Runs an engine's own benchmark several times in one process, so that it is imported only once.

The argument is JSON: the `modules` that may be the benchmark, the arguments of each of the
`rounds`, and two files. After the first round it creates `warm`, and waits until `go` exists.
"""

import importlib.util
import json
import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path


def _exists(module: str) -> bool:
    with suppress(ModuleNotFoundError):
        return importlib.util.find_spec(module) is not None
    return False


def main(modules: list[str], rounds: list[list[str]], warm: str, go: str) -> None:
    if not (module := next(filter(_exists, modules), None)):
        sys.exit(f"this release has no {modules[0]}")
    for arguments in rounds:
        sys.argv[1:] = arguments
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            if ending.code:
                raise
        Path(warm).touch()
        while not Path(go).exists():
            time.sleep(0.05)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
