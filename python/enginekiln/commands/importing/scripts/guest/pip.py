"""Answers `pip show`, by which some scripts find the engine, and notes what they would install."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from _stand_ins import log
from packaging.requirements import InvalidRequirement, Requirement

_PACKAGE, _VERSION = os.environ["ENGINEKILN_PACKAGE"].split()
_WITH_VALUE = (
    *("-i", "--index-url", "--extra-index-url", "--index", "--index-strategy", "--trusted-host"),
    *("-f", "--find-links", "-c", "--constraint", "--no-binary", "--only-binary", "--cache-dir"),
    *("-p", "--python", "-t", "--target", "--timeout", "--retries", "--root-user-action"),
    *("--torch-backend", "-C", "--config-settings"),
)


def _show(name: str) -> None:
    try:
        found = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        sys.exit(f"WARNING: Package(s) not found: {name}")
    print(f"Name: {found.name}\nVersion: {found.version}")
    print(f"Location: {os.environ['ENGINEKILN_SITE']}")


def _wanted(arguments: list[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word in ("-r", "--requirement"):
            with open(next(words)) as file:
                for line in (line.partition("#")[0].strip() for line in file):
                    yield from _wanted(line.split() if line.startswith("-") else [line])
        elif word in _WITH_VALUE:
            next(words, "")
        elif word and not word.startswith("-"):
            yield word


def _kind(wanted: str, keeps_what_fits: bool) -> str:
    """Whether it `installs` another package or `replaces` the engine. Empty if it does neither."""
    with suppress(InvalidRequirement):
        need = Requirement(wanted)
        if need.name.lower().replace("_", "-").removesuffix("-python") == _PACKAGE:
            is_pinned = str(need.specifier).startswith("==")
            fits = not need.url and need.specifier.contains(_VERSION, prereleases=True)
            return "" if fits and (keeps_what_fits or is_pinned) else "replaces"
        if not wanted.endswith((".whl", ".tar.gz")) and not need.url:
            return "installs"
    # Only its name can show that an archive or a repository is not a fork of the engine.
    is_named = "://" in wanted or wanted.endswith((".whl", ".tar.gz"))
    return "installs" if is_named and _PACKAGE not in wanted.lower() else "replaces"


def main(arguments: list[str]) -> None:
    command = next((word for word in arguments if not word.startswith("-")), "")
    if command == "show":
        _show(arguments[-1])
    elif command in ("install", "uninstall"):
        keeps_what_fits = {"-U", "--upgrade", "--force-reinstall", "--reinstall"}.isdisjoint(
            arguments
        )
        for wanted in _wanted(arguments[arguments.index(command) + 1 :]):
            if kind := _kind(wanted, keeps_what_fits):
                log(kind, wanted.rpartition("/")[2] or wanted)  # An address may hold a login.
    else:
        sys.exit(f"pip cannot {command} here. It knows only `show`, `install` and `uninstall`.")


if __name__ == "__main__":
    main(sys.argv[1:])
