"""Runs an engine's own benchmark on request, in one process, so that it is imported only once.

The arguments are a folder and the modules that may be the benchmark. For the round N, counted from
0, it waits for the file N.arguments, which is a JSON list. After the round it creates N.done.
"""

import importlib.util
import itertools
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


def main(folder: str, *modules: str) -> None:
    if not (module := next(filter(_exists, modules), None)):
        sys.exit(f"this release has no {modules[0]}")
    for number in itertools.count():
        while not (request := Path(folder, f"{number}.arguments")).exists():
            time.sleep(0.02)
        sys.argv[1:] = json.loads(request.read_bytes())
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            if ending.code:
                raise
        request.with_suffix(".done").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
