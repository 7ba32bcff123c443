"""Built files, found through Bazel's runfiles."""

import os
from pathlib import Path

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile
from runfiles import Runfiles


def runfile(variable):
    if os.path.isabs(os.environ[variable]):  # Given by hand, outside Bazel.
        return Path(os.environ[variable])
    return Path(Runfiles.Create().Rlocation(os.environ[variable], source_repo=""))


def install(wheel, site):
    """Install with PyPA's installer, which shares no code with the tool under test."""
    schemes = dict.fromkeys(("purelib", "platlib", "data", "headers"), str(site))
    destination = SchemeDictionaryDestination(
        schemes | {"scripts": str(site / "bin")}, "python", "posix"
    )
    with WheelFile.open(wheel) as source:
        installer.install(source, destination, {})
    return site


def validate_record(wheel):
    with WheelFile.open(wheel) as source:
        source.validate_record()
