"""Reads a Python environment: its version, its folders and its installed distributions."""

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
from enginekiln.fetch.origins.install import record_rows
from enginekiln.fetch.pin import canonical_name
from enginekiln.wheels import manifest
from enginekiln.wheels.manifest import Manifest

# Triton looks for headers by the scheme posix_prefix. Debian's default scheme has none.
_PATHS_SCRIPT = """
import json, sys, sysconfig
version = "%d.%d.%d" % sys.version_info[:3]
folders = sysconfig.get_path("scripts"), sysconfig.get_path("include", "posix_prefix")
print(json.dumps([sys.path[1:], version, *folders]))
"""


class CudaVersion(NamedTuple):
    major: int
    minor: int

    @classmethod
    def after(cls, pattern: str, text: str) -> "CudaVersion | None":
        """Read the version that follows the first match of a regular expression in `text`."""
        match = re.search(pattern + r"(\d+)\.(\d+)", text, re.M)
        return cls(int(match[1]), int(match[2])) if match else None

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Installed(NamedTuple):
    """An installed distribution."""

    name: str
    version: str
    site: Path
    distribution: metadata.Distribution
    record: dict[str, str]  # The hash of each file, as its RECORD has it.

    @property
    def folder(self) -> Path:
        """The folder of the package that it installs."""
        engine = ENGINES.get(self.name)
        return self.site / (engine.package if engine else self.name.replace("-", "_"))

    def read_text(self, file: str) -> str:
        """Read a file in the package's folder. Return "" if it cannot be read."""
        try:
            return (self.folder / file).read_text(errors="replace")
        except OSError:
            return ""

    @property
    def manifest(self) -> Manifest | None:
        text = self.distribution.read_text(manifest.FILE)
        return Manifest.parse(text.encode(), f"the manifest of {self.name}") if text else None


class Environment(NamedTuple):
    python: str
    version: str  # Such as 3.12.1.
    path: list[str]  # Its sys.path.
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
                # Not `found.files`: from Python 3.12 on it leaves out files that are missing.
                record = {row[0]: row[1] for row in record_rows(found) if len(row) == 3}
                packages.setdefault(name, Installed(name, found.version, site, found, record))
        return cls(python, version, path, packages, Path(scripts), Path(include))

    @property
    def short_version(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def bytecode_tag(self) -> str:
        return f"cpython-{self.short_version.replace('.', '')}"

    @property
    def engines(self) -> list[Installed]:
        return [self.packages[name] for name in ENGINES if name in self.packages]

    @property
    def servers(self) -> list[Installed]:
        """The installed engines that serve, as opposed to their companions."""
        return [engine for engine in self.engines if ENGINES[engine.name].serves]

    @property
    def compiling(self) -> set[str]:
        """The names of the engines that run nvcc themselves."""
        return {engine.name for engine in self.engines if ENGINES[engine.name].jit}

    @property
    def torch_cuda(self) -> CudaVersion | None:
        """The CUDA version that torch was built for, or None for a build without CUDA."""
        source = torch.read_text("version.py") if (torch := self.packages.get("torch")) else ""
        return CudaVersion.after(r"^cuda\b.*= *['\"]", source)


def find_environment(python: str | None) -> Environment:
    """Read the environment of `python`, which is an interpreter or an environment's folder.

    The default is our own environment or, if that has no engine, that of the python3 on PATH.
    """
    if python:
        return _read_from(os.path.join(python, "bin/python") if os.path.isdir(python) else python)
    # `python -m` puts the working folder first, which a launched engine does not have.
    path = [folder for folder in sys.path if folder != os.getcwd()]
    version = "{}.{}.{}".format(*sys.version_info)
    scripts, include = sysconfig.get_path("scripts"), sysconfig.get_path("include", "posix_prefix")
    own = Environment.of(sys.executable, path, version, scripts, include)
    other = shutil.which("python3")
    return own if own.engines or not other else _read_from(other)


def _read_from(python: str) -> Environment:
    """Ask another interpreter for its paths, and read the distributions there."""
    try:
        answer = subprocess.run(
            [python, "-c", _PATHS_SCRIPT], capture_output=True, check=True, timeout=60
        )
        return Environment.of(python, *json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        raise InputError(
            f"{python} does not run as Python. Give --python an interpreter, or its environment."
        ) from None
