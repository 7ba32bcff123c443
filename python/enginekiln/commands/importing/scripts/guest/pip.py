"""Answers `pip show`, by which some scripts find the engine."""

import os
import sys
from importlib import metadata

if __name__ == "__main__":
    if sys.argv[1:2] != ["show"]:
        sys.exit("pip cannot install here, and a patch cannot add a package. Only `show` works.")
    try:
        found = metadata.distribution(sys.argv[-1])
    except metadata.PackageNotFoundError:
        sys.exit(f"WARNING: Package(s) not found: {sys.argv[-1]}")
    print(f"Name: {found.name}\nVersion: {found.version}")
    print(f"Location: {os.environ['ENGINEKILN_SITE']}")
