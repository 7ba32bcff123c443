"""Checks that the engines and torch have bytecode, without which each process starts slowly."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from enginekiln.doctor.environment import Environment
from enginekiln.doctor.finding import Finding

# An earlier launch leaves bytecode for only the modules that it used, and that share is enough.
_ENOUGH_SHARE = 0.1


def _lacks_bytecode(package: Path, tag: str) -> bool:
    prefix = os.environ.get("PYTHONPYCACHEPREFIX")
    modules = compiled = 0
    for folder, _, names in os.walk(package.absolute()):
        cache = Path(prefix + folder) if prefix else Path(folder, "__pycache__")
        for stem in (name.removesuffix(".py") for name in names if name.endswith(".py")):
            modules += 1
            compiled += os.path.exists(cache / f"{stem}.{tag}.pyc")
    return compiled < modules * _ENOUGH_SHARE


def check_bytecode(environment: Environment) -> Iterator[Finding]:
    large = filter(None, (*environment.engines, environment.packages.get("torch")))
    tag = environment.bytecode_tag
    if uncompiled := [found for found in large if _lacks_bytecode(found.folder, tag)]:
        problem = (
            f"there is no bytecode for {', '.join(found.name for found in uncompiled)}, "
            "so each process spends about 20 s on imports until some is saved"
        )
        sites = sorted({str(found.site) for found in uncompiled})
        command = shlex.join([environment.python, "-m", "compileall", "-q", "-j0", *sites])
        fix = f"{command}, or give `uv pip install` --compile-bytecode"
        yield Finding("warning", "bytecode", problem, fix)
