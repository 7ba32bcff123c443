"""What scripts and programs were written against in the released commit still holds."""

import argparse
import ast
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import tomllib
from support.interface import python_names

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


def parameters(signature):
    """Those that may be given by position, and all by name, each with its default."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    named = zip([*ordered, *given.kwonlyargs], defaults, strict=True)
    return [p.arg for p in ordered], {p.arg: value and ast.unparse(value) for p, value in named}


def test_yue2_kernels_takes_every_call_that_it_took(interface):
    today = python_names(Path("python/yue2_kernels"))
    assert interface["yue2_kernels"].keys() - today.keys() == set()
    for name, signature in interface["yue2_kernels"].items():
        if signature:
            (old_order, old), (new_order, new) = parameters(signature), parameters(today[name])
            assert new_order[: len(old_order)] == old_order, name
            assert old.keys() <= new.keys(), name
            assert all(new[key] == default for key, default in old.items() if default), name
            assert all(new[key] for key in new.keys() - old.keys()), name
