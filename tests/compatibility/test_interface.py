"""What scripts and programs were written against in the released commit still holds."""

import argparse
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import tomllib

from enginekiln.pipeline.checking import Surveyed


class ParsedError(Exception):
    """Stops a command line before it runs."""


def test_the_entry_point_takes_every_command_and_flag(interface, monkeypatch):
    scripts = tomllib.loads(Path("pyproject.toml").read_text())["project"]["scripts"]
    assert interface["scripts"].items() <= scripts.items()
    main = EntryPoint("enginekiln", interface["scripts"]["enginekiln"], "console_scripts").load()
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*given):
        raise ParsedError(parse(*given))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.delenv("BUILD_WORKING_DIRECTORY", raising=False)
    for line in [*interface["commands"], "import word word -- --the-scripts-own"]:
        with pytest.raises(ParsedError):
            main(line.split())


def test_an_extension_keeps_its_keys(interface):
    """The toy release has none, as they need CMake."""
    assert set(interface["extension"]) <= set(Surveyed._fields)
