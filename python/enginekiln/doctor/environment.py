"""The distributions that a Python sees."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines import ENGINES
from enginekiln.fetch.pin import canonical_name
from enginekiln.wheels import manifest
from enginekiln.wheels.manifest import Manifest

# The scheme is the one that Triton takes: Debian's default names a folder without headers.
_ASK = """
import json, sys, sysconfig
version = "%d.%d.%d" % sys.version_info[:3]
folders = sysconfig.get_path("scripts"), sysconfig.get_path("include", "posix_prefix")
print(json.dumps([sys.path[1:], version, *folders]))
"""


def text_of(file: Path) -> str:
    """Empty for a file that cannot be read."""
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


class Installed(NamedTuple):
    name: str
    version: str
    site: Path
    distribution: metadata.Distribution

    @property
    def folder(self) -> Path:
        """That of its package."""
        engine = ENGINES.get(self.name)
        return self.site / (engine.package if engine else self.name.replace("-", "_"))

    @property
    def manifest(self) -> Manifest | None:
        text = self.distribution.read_text(manifest.FILE)
        return Manifest.parse(text.encode(), f"the manifest of {self.name}") if text else None


class Environment(NamedTuple):
    python: str
    version: str
    path: list[str]
    packages: dict[str, Installed]
    scripts: Path
    include: Path  # Where Python.h belongs.

    @classmethod
    def of(
        cls, python: str, path: list[str], version: str, scripts: str, include: str
    ) -> "Environment":
        packages: dict[str, Installed] = {}
        for found in metadata.distributions(path=path):
            if "Name" in found.metadata and "Version" in found.metadata:
                name, site = canonical_name(found.name), Path(str(found.locate_file("")))
                packages.setdefault(name, Installed(name, found.version, site, found))
        return cls(python, version, path, packages, Path(scripts), Path(include))

    @property
    def engines(self) -> list[Installed]:
        return [self.packages[name] for name in ENGINES if name in self.packages]

    @property
    def servers(self) -> list[Installed]:
        return [engine for engine in self.engines if ENGINES[engine.name].serves]

    @property
    def compiling(self) -> set[str]:
        """The engines that call nvcc themselves."""
        return {engine.name for engine in self.engines if ENGINES[engine.name].jit}

    @property
    def torch_cuda(self) -> tuple[int, int] | None:
        torch = self.packages.get("torch")
        text = text_of(torch.folder / "version.py") if torch else ""
        match = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", text, re.M)
        return (int(match[1]), int(match[2])) if match else None


def find_environment(python: str | None) -> Environment:
    """By default this Python's or, if that has no engine, that of the python3 on PATH."""
    if python:
        return _ask(os.path.join(python, "bin/python") if os.path.isdir(python) else python)
    # `python -m` puts the working folder first, which a launched engine does not have.
    path = [folder for folder in sys.path if folder != os.getcwd()]
    version = "{}.{}.{}".format(*sys.version_info)
    scripts, include = sysconfig.get_path("scripts"), sysconfig.get_path("include", "posix_prefix")
    own = Environment.of(sys.executable, path, version, scripts, include)
    other = shutil.which("python3")
    return own if own.engines or not other else _ask(other)


def _ask(python: str) -> Environment:
    try:
        answer = subprocess.run([python, "-c", _ASK], capture_output=True, check=True, timeout=60)
        return Environment.of(python, *json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        raise InputError(
            f"{python} does not run as Python. Give --python an interpreter, or its environment."
        ) from None
