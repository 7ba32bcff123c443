"""The commands, options and variables that the docs of commit 46859d1 show still exist."""

import argparse
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import tomllib

import enginekiln
from enginekiln.pipeline.checking import ExtensionReport

VARIABLES = [
    "ENGINEKILN_CACHE",
    "ENGINEKILN_DEBIAN_MIRROR",
    "ENGINEKILN_SKIP_GPU_CHECK",
    "ENGINEKILN_WHEEL",
    "HF_ENDPOINT",
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
]


class ParsedError(Exception):
    """Stops a command line before it runs."""


def test_the_entry_point_takes_every_command_and_flag(interface, monkeypatch):
    scripts = tomllib.loads(Path("pyproject.toml").read_text())["project"]["scripts"]
    main = EntryPoint("enginekiln", scripts["enginekiln"], "console_scripts").load()
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*given):
        raise ParsedError(parse(*given))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.delenv("BUILD_WORKING_DIRECTORY", raising=False)
    for line in [*interface["commands"], "import word word -- --the-scripts-own"]:
        with pytest.raises(ParsedError):
            main(line.split())


def test_the_code_still_names_each_documented_variable():
    """This catches a rename. Each variable's effect is tested with its command."""
    code = "".join(path.read_text() for path in Path(enginekiln.__file__).parent.rglob("*.py"))
    assert [name for name in VARIABLES if f'"{name}"' not in code] == []


def test_an_extension_keeps_its_keys(interface):
    """The toy release has none, as they need CMake."""
    assert set(interface["extension"]) <= set(ExtensionReport._fields)
