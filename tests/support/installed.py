"""A lane's bundle in a new environment, and the programs that tests run there."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from engine_server import user_variables
from support.runfiles import runfile

from enginekiln.serving.installing import install_bundle

_TESTS = Path(__file__).absolute().parent.parent


class Installed:
    before = ()  # Starts each command.
    test_tools = (Path(pytest.__file__).parent.parent,)

    def __init__(self, root):
        self.bundle = runfile("BUNDLE")
        self.environment = install_bundle(self.bundle, root / "env")
        self.variables = user_variables(root / "home")

    def run(self, *words, before=(), **variables):
        done = subprocess.run(
            [*self.before, *before, self.environment.python, *words],
            env=self.variables | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not done.returncode, done.stdout[-6000:] + done.stderr[-6000:]
        return done.stdout

    def probe(self, name, *words, **options):
        """What a program of `probes` prints last, as JSON."""
        printed = self.run("-P", _TESTS / f"support/probes/{name}.py", *words, **options)
        return json.loads(printed.splitlines()[-1])

    def pytest(self, *files, options=(), **variables):
        """The test tools come after the runtime, so that none hides a locked package."""
        tools = list(map(str, (_TESTS, *self.test_tools)))
        start = f"import sys; sys.path += {tools}; import pytest; sys.exit(pytest.main())"
        found = {k: v for k, v in os.environ.items() if k.startswith(("RUNFILES_", "TEST_TMPDIR"))}
        options = [*options, "-q", f"--config-file={_TESTS.parent / 'pyproject.toml'}"]
        paths = [_TESTS / file for file in files]
        print(self.run("-c", start, *options, *paths, **found, **variables)[-400:])
