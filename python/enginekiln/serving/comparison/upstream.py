"""Runs upstream's tests against the installed engines, and finds those that only patches fail."""

import json
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.reporting import detail, say
from enginekiln.fetch.unpacking import unpack
from enginekiln.serving.comparison.scripts import logged_pytest
from enginekiln.serving.environment import Environment
from enginekiln.serving.launch import Program
from enginekiln.steps.upstream_tests import FOUND, PATCHED, UNPATCHED

_FAILED, _UNFINISHED = "failed", "unfinished"
_PYTEST_RAN = (0, 1, 5)  # Its exit codes for: all passed, some failed, and there are no tests.


class UpstreamResult(NamedTuple):
    has_tests: bool  # False for a release whose sources have none.
    files: list[str]  # Those that were run.
    left_out: list[str]  # Related files, beyond the number to run.
    passed: int
    regressions: list[str]  # The tests that fail with the patches, and not without them.
    failing_anyway: list[str]
    unfinished: list[str]  # The files whose time ran out.


class _Suite(NamedTuple):
    """Upstream's tests, unpacked, with the environment to run them in."""

    folder: Path
    environment: Environment
    variables: Mapping[str, str]

    def run(self, file: str, seconds: float, skipped: Collection[str] = ()) -> dict[str, str]:
        """Run a file, and return each test's outcome, and the file's if it does not finish."""
        log, skip = self.folder / "outcomes.jsonl", self.folder / "skip.json"
        log.write_text("")
        skip.write_text(json.dumps(list(skipped)))
        paths = {"tools": self.folder.with_name("tools"), "log": log, "skip": skip}
        task = json.dumps({"file": file, **paths}, default=str)
        # Many of them would download a model of several gigabytes.
        variables = {"HF_HUB_OFFLINE": "1", **self.environment.variables(self.variables)}
        command = [str(self.environment.python), logged_pytest.__file__, task]
        program = Program(command, variables, self.folder)
        try:
            code = program.wait(seconds)
        finally:
            program.kill()
        detail(program.log)
        outcomes: dict[str, str] = dict(map(json.loads, log.read_text().splitlines()))
        if code is None:
            return outcomes | {file: _UNFINISHED}
        outcomes = {test: _FAILED if was == "started" else was for test, was in outcomes.items()}
        # With no failure to show for it, pytest has crashed while it loaded the tests.
        is_explained = code in _PYTEST_RAN or _FAILED in outcomes.values()
        return outcomes if is_explained else outcomes | {file: _FAILED}


def run_upstream_tests(
    gathered: Path,
    patched: Environment,
    unpatched: Environment,
    variables: Mapping[str, str],
    count: int,
    seconds: float,
) -> UpstreamResult:
    """Run the first `count` files that `steps.upstream_tests` has gathered, for `seconds` each."""
    found = json.loads((gathered / FOUND).read_bytes())
    files, left_out = found["files"][:count], found["files"][count:]
    result, passed = UpstreamResult(found["has_tests"], files, left_out, 0, [], [], []), 0
    if not files:
        return result
    with tempfile.TemporaryDirectory() as name:
        new = _Suite(Path(name, "patched"), patched, variables)
        old = _Suite(Path(name, "unpatched"), unpatched, variables)
        unpack(gathered.glob("*.whl"), Path(name, "tools"))
        unpack([gathered / PATCHED], new.folder)
        unpack([gathered / UNPATCHED], old.folder)
        for file in files:
            say(f"Running upstream's {file}")
            outcomes = new.run(file, seconds)
            passed += list(outcomes.values()).count("passed")
            result.unfinished.extend([file] * (outcomes.get(file) == _UNFINISHED))
            if not (failed := [test for test, was in outcomes.items() if was == _FAILED]):
                continue
            others = outcomes.keys() - set(failed)
            before = old.run(file, seconds, others) if (old.folder / file).exists() else {}
            for test in failed:
                was = before.get(test)
                if was == _FAILED:
                    result.failing_anyway.append(test)
                elif was in (None, "started") and before.get(file) == _UNFINISHED:
                    result.unfinished.extend([file] * (file not in result.unfinished))
                else:
                    result.regressions.append(test)
    return result._replace(passed=passed)
