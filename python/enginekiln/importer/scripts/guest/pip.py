"""Replaces pip and uv in the sandbox: it answers `pip show`, and logs what would be installed."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from _stubs import log
from packaging.requirements import InvalidRequirement, Requirement

_PACKAGE, _VERSION = os.environ["ENGINEKILN_PACKAGE"].split()
_REINSTALLING = {"-U", "--upgrade", "--force-reinstall", "--reinstall"}
# The options of pip and uv that take a value.
_WITH_VALUE = (
    *("-i", "--index-url", "--extra-index-url", "--index", "--index-strategy", "--trusted-host"),
    *("-f", "--find-links", "-c", "--constraint", "--no-binary", "--only-binary", "--cache-dir"),
    *("-p", "--python", "-t", "--target", "--timeout", "--retries", "--root-user-action"),
    *("--torch-backend", "-C", "--config-settings", "--default-index", "--prerelease"),
    *("--prefix", "--root", "--override", "--overrides", "--constraints", "--link-mode"),
    *("--upgrade-strategy", "--progress-bar", "--default-timeout", "--proxy", "--cert"),
    *("--reinstall-package", "-P", "--upgrade-package", "--exclude-newer", "--resolution"),
    *("--log", "--exists-action", "--client-cert", "--use-feature", "--use-deprecated", "--color"),
    *("--config-file", "--directory", "--project", "--python-preference", "--keyring-provider"),
)


def _show(name: str) -> None:
    try:
        found = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        log("absent", name)
        sys.exit(f"WARNING: Package(s) not found: {name}")
    print(f"Name: {found.name}\nVersion: {found.version}")
    print(f"Location: {os.environ['ENGINEKILN_SITE']}")


def _wanted(arguments: list[str], options: dict[str, str], folder: str = "") -> Iterator[str]:
    """Yield the requirements in pip's arguments, and put the options into `options`.

    `folder` is the folder of the requirements file that the arguments come from, if any.
    """
    words = iter(arguments)
    for word in words:
        option, has_value, value = word.partition("=")
        if re.match(r"-[rcif][^=]", word):
            option, has_value, value = word[:2], "=", word[2:]
        if option in ("-r", "--requirement", "--requirements"):
            path = os.path.join(folder, value if has_value else next(words))
            data = Path(path).read_bytes()
            lines = re.sub(r"\\\r?\n", " ", data.decode(json.detect_encoding(data))).splitlines()
            for line in (re.sub(r"(^|\s)(#|--hash\b).*", "", line).strip() for line in lines):
                inner = line.split() if line.startswith("-") else [line]
                yield from _wanted(inner, options, os.path.dirname(path))
        elif option in _WITH_VALUE:
            options[option] = value if has_value else next(words, "")
        elif option == "--editable" and has_value:
            yield value
        elif re.fullmatch(r"-[a-zA-Z]+", word):
            options.update({f"-{letter}": "" for letter in word[1:]})
        elif word.startswith("-"):
            options[option] = value
        elif word:
            yield word


def _kind(wanted: str, is_plain_install: bool) -> str:
    """Say whether a requirement "installs" another package, "replaces" the engine, or neither.

    A plain install has no flag such as --upgrade, so it keeps an engine that meets the requirement.
    """
    with suppress(InvalidRequirement):
        need = Requirement(wanted)
        # The package `flashinfer` is published as flashinfer-python.
        if need.name.lower().replace("_", "-").removesuffix("-python") == _PACKAGE:
            is_pinned = str(need.specifier).startswith("==")
            fits = not need.url and need.specifier.contains(_VERSION, prereleases=True)
            return "" if fits and (is_plain_install or is_pinned) else "replaces"
        if not wanted.endswith((".whl", ".tar.gz")) and not need.url:
            return "installs"
    # A URL or an archive counts as the engine if it has the engine's name. A folder always does.
    is_url_or_archive = "://" in wanted or wanted.endswith((".whl", ".tar.gz"))
    return "installs" if is_url_or_archive and _PACKAGE not in wanted.lower() else "replaces"


def _command_in(arguments: list[str]) -> str:
    """Return the first word that is neither an option nor an option's value."""
    pairs = zip(["", *arguments], arguments, strict=False)
    return next((word for last, word in pairs if word[:1] != "-" and last not in _WITH_VALUE), "")


def main(arguments: list[str]) -> None:
    command = _command_in(arguments)
    if command == "show":
        _show(arguments[-1])
    elif command in ("install", "uninstall"):
        is_plain_install = _REINSTALLING.isdisjoint(arguments)
        options = {k: v for k, v in os.environ.items() if re.match(r"(PIP|UV)_.*(INDEX|LINKS)", k)}
        arguments.remove(command)
        all_wanted = list(_wanted(arguments, options))
        log("pip", json.dumps([command, all_wanted, options, os.getcwd()]))
        for wanted in all_wanted:
            if kind := _kind(wanted, is_plain_install):
                log(kind, wanted.rpartition("/")[2] or wanted)  # A URL may contain credentials.
            named = re.match(r"([\w.-]+)(?:\[.*\])? *(?:== *([\w.]+)$|[<>=~!]|$)", wanted)
            if named and (command, kind) == ("install", "installs"):
                log("adds", f"{named[1]} {named[2] or ''}")
    elif command in ("list", "freeze", "tree"):
        joint = "==" if command == "freeze" else " "
        for found in metadata.distributions():
            print(f"{found.name}{joint}{found.version}")
    elif command in ("download", "wheel"):
        log("network", f"pip {command}")
        sys.exit(f"pip cannot {command} here, with no network.")
    elif command == "config":
        log("system", "pip config")
    elif command not in ("", "cache", "check"):
        sys.exit(f"pip cannot {command} here. It knows `show`, `list`, `install` and `uninstall`.")


def uv(arguments: list[str]) -> None:
    """Replace uv, of which only `uv pip` and `uv venv` work with no network."""
    if (command := _command_in(arguments)) in ("pip", "venv"):
        arguments.remove(command)
        if command == "venv":
            os.execv(sys.executable, [sys.executable, "-m", "venv", *arguments])
        main(arguments)
    elif command not in ("", "cache"):
        log("network", f"uv {command}")
        sys.exit(f"uv cannot {command} here")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-uv"]:
        uv(sys.argv[2:])
    else:
        main(sys.argv[1:])
