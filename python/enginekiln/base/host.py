"""Tells which CPU this machine has."""

import os

# A lock or a Bazel target that names no CPU is for this one.
DEFAULT_CPU = "x86_64"


def cpu() -> str:
    return os.uname().machine
