"""Whether the large packages were compiled to bytecode."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from enginekiln.doctor.environment import Environment
from enginekiln.doctor.finding import Finding

# A launch that could write leaves bytecode for only the modules that it used, and that is enough.
_ENOUGH = 0.1


def _lacks_bytecode(package: Path, tag: str, prefix: str | None) -> bool:
    modules = compiled = 0
    for folder, _, names in os.walk(package.absolute()):
        cache = Path(prefix + folder) if prefix else Path(folder, "__pycache__")
        for stem in (name.removesuffix(".py") for name in names if name.endswith(".py")):
            modules += 1
            compiled += os.path.exists(cache / f"{stem}.{tag}.pyc")
    return compiled < modules * _ENOUGH


def check_bytecode(environment: Environment, variables: Mapping[str, str]) -> Iterator[Finding]:
    tag = "cpython-" + "".join(environment.version.split(".")[:2])
    large = filter(None, (*environment.engines, environment.packages.get("torch")))
    prefix = variables.get("PYTHONPYCACHEPREFIX")
    if bare := [found for found in large if _lacks_bytecode(found.folder, tag, prefix)]:
        problem = (
            f"there is no bytecode for {', '.join(found.name for found in bare)}, "
            "so each process spends about 20 s on imports until some is saved"
        )
        sites = sorted({str(found.site) for found in bare})
        command = shlex.join([environment.python, "-m", "compileall", "-q", "-j0", *sites])
        fix = f"{command}, or give `uv pip install` --compile-bytecode"
        yield Finding("warning", "bytecode", problem, fix)
