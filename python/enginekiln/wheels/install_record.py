"""Defines the file in which `enginekiln install` notes what it has put into an environment."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, document

FILE = "enginekiln-install.json"


class Held(NamedTuple):
    """One package that was installed."""

    key: str  # Names the wheel's contents: its hash, or that of the step that built it.
    dist_info: str
    status: str  # A hash of its files' sizes and times, which any edit changes.


class InstallRecord(NamedTuple):
    packages: Mapping[str, Held] = {}
    # Set while an install is under way: for each package that it changes, every file in
    # site-packages that the old or the new version has.
    unfinished: Mapping[str, list[str]] = {}
    # What was asked for, so that `status` can tell whether the environment is out of date.
    spec: str = ""
    build: str = ""

    @classmethod
    def read(cls, environment: Path) -> "InstallRecord":
        """Read an environment's record, which is empty if we never installed there."""

        def build(saved: document.Fields) -> InstallRecord:
            packages = {name: Held(**held) for name, held in saved["packages"].items()}
            return cls(packages, saved["unfinished"], saved["spec"], saved["build"])

        return document.read(path, build) if (path := environment / FILE).is_file() else cls()

    def write(self, environment: Path) -> None:
        packages = {name: held._asdict() for name, held in sorted(self.packages.items())}
        fields = self._asdict() | {"packages": packages}
        atomic.write_bytes(environment / FILE, document.render(fields))
