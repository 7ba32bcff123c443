"""The machine that this runs on."""

import os

# That of every lock, and every Bazel target, which names none.
DEFAULT_CPU = "x86_64"


def cpu() -> str:
    return os.uname().machine
