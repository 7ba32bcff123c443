"""Calls one function of enginekiln with named arguments, for a Bazel action or repository rule.

    python -m enginekiln.bazel steps.wheel.prune --wheel=FILE --target=TARGET --out=FOLDER

The function's annotations say how each value is read. A flag is repeated for each item of a list.
Compile actions depend on this file, so an edit to it repeats them all.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, get_origin

from enginekiln.base.errors import exit_code_of


def _read(kind: type, text: str) -> object:
    if kind in (str, Path):
        return kind(text)
    if kind is bool:
        return text == "True"
    return import_module("enginekiln.bazel.records").read(kind, text)


def call(name: str, flags: Sequence[str]) -> None:
    """Import the function with this name, and call it with the flags."""
    module, _, attribute = name.rpartition(".")
    function = getattr(import_module(f"enginekiln.{module}"), attribute)
    kinds = function.__annotations__
    lists = [key for key, kind in kinds.items() if get_origin(kind) is Sequence]
    arguments: dict[str, Any] = {key: [] for key in lists}
    for flag in flags:
        key, _, text = flag.removeprefix("--").partition("=")
        # Of `Sequence[X]` and of `X | None`, this takes X.
        value = _read(next(iter(get_args(kinds[key])), kinds[key]), text)
        arguments[key] = [*arguments[key], value] if key in lists else value
    function(**arguments)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: call(sys.argv[1], sys.argv[2:])))
