"""Decides which package's copy is the right one, where several packages install the same file.

Installers let the last wheel win, and pip and uv choose different orders.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from enginekiln.fetch.pin import canonical_name

# What wheels ship by accident, and no package imports: a project's tests, documents and build code.
_STRAY = re.compile(
    r"(tests?|docs?|examples?|benchmarks?|scripts|tools|licenses|__pycache__)/"
    r"|(build_\w+|setup|conftest|__init__)\.py$|(?![^/]*\.(py|pth|so)$)[^/]*$"
)


def is_stray(path: str) -> bool:
    """Say whether a path in site-packages is one on whose contents no program depends."""
    return bool(_STRAY.match(path))


def required_names(requirements: Iterable[str]) -> set[str]:
    """Return the packages that Requires-Dist lines name, except those that only extras need."""
    lines = (line for line in requirements if not re.search(r"\bextra *==", line))
    return {canonical_name(match[0]) for line in lines if (match := re.match(r"[\w.-]+", line))}


def rightful_owner(requires: Mapping[str, Collection[str]], suffix: str) -> str | None:
    """Choose among the packages that share a file, or return None if nothing says which is right.

    `requires` gives each package's requirements. One that requires all the others is meant to be
    installed over them. Failing that, one is right if its name ends in the GPU runtime's `suffix`.
    """
    on_top = [name for name, needs in requires.items() if requires.keys() <= {name, *needs}]
    for_runtime = [name for name in requires if suffix and name.endswith(suffix)]
    return next((names[0] for names in (on_top, for_runtime) if len(names) == 1), None)
