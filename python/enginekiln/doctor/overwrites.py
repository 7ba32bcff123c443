"""Checks for wheels that install different files under one name, and so overwrite each other."""

import os
from collections import defaultdict
from collections.abc import Iterator

from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.gpu.nvidia.packages import name_suffix
from enginekiln.wheels.shared_files import is_stray, required_names, rightful_owner
from enginekiln.wheels.wheel import Row


def _contested_files(environment: Environment) -> dict[tuple[str, ...], list[str]]:
    """Return the paths that several packages record with different hashes, by those packages."""
    claims: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for package in environment.packages.values():
        site = str(package.site)
        for path, digest in package.record.items():
            if digest.startswith("sha256=") and not path.startswith("../"):
                claims[site, path][package.name] = digest
    contested = defaultdict(list)
    for (_, path), digests in claims.items():
        if len(set(digests.values())) > 1 and not is_stray(path):
            contested[tuple(sorted(digests))].append(path)
    return contested


def _is_intact(package: Installed, path: str) -> bool:
    file = package.site / path
    return os.path.isfile(file) and Row.of(file.read_bytes()).digest == package.record[path]


def check_overwrites(environment: Environment) -> Iterator[Finding]:
    """Report shared files, unless all of them are from the package that is meant to win."""
    suffix = name_suffix(str(environment.torch_cuda or ""))
    for names, paths in sorted(_contested_files(environment).items()):
        packages = [environment.packages[name] for name in names]
        requires = {
            each.name: required_names(each.distribution.requires or ()) for each in packages
        }
        intact = [each.name for each in packages if all(_is_intact(each, path) for path in paths)]
        if (owner := rightful_owner(requires, suffix)) in intact:
            continue
        problem = f"{' and '.join(names)} overwrite {len(paths)} of each other's files, such as "
        problem += min(paths)
        if owner:
            wanted = f"{owner}=={environment.packages[owner].version}"
            fix = f"pip install --force-reinstall --no-deps {wanted}"
            yield Finding("error", "files", f"{problem}, and those of {owner} are needed", fix)
        else:
            state = f"all are from {intact[0]}" if intact else "no package has all of its own"
            fix = "uninstall all of them, and install only the one that you need"
            yield Finding("warning" if intact else "error", "files", f"{problem}; {state}", fix)
