"""Runs pytest on one file, and logs each test's start and outcome at once, in case of a crash.

The argument is JSON: the `file`, the folder with the `tools`, the `log` to append JSON lines to,
and a file that lists the tests to `skip`.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


class Logger:
    """A pytest plugin."""

    def __init__(self, log: str, skipped: list[str]) -> None:
        self._log, self._skipped = log, set(skipped)

    def _write(self, test: str, outcome: str) -> None:
        with open(self._log, "a") as log:
            print(json.dumps([test, outcome]), file=log)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if item.nodeid not in self._skipped]

    def pytest_collectreport(self, report: Any) -> None:  # noqa: ANN401 - pytest's own
        if report.failed:
            self._write(report.nodeid, "failed")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "started")

    def pytest_runtest_logreport(self, report: Any) -> None:  # noqa: ANN401 - pytest's own
        if report.when == "call" or not report.passed:
            self._write(report.nodeid, report.outcome)


def main(file: str, tools: str, log: str, skip: str) -> int:
    # The tools come last, so that none hides a locked package. Tests import `tests` by name.
    sys.path += [os.getcwd(), tools]
    logger = Logger(log, json.loads(Path(skip).read_bytes()))
    options = ["-q", "--tb=short", "--rootdir=.", "-p", "no:cacheprovider"]
    return int(import_module("pytest").main([*options, file], plugins=[logger]))


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
