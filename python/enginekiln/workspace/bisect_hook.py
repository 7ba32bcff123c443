"""Makes the Python of a `bisect` trial import the trial's packages, whatever else is on its path.

Python searches the working folder or the script's folder before PYTHONPATH, so a checkout of the
engine there would be tested in every trial. `bisect` copies this file as `sitecustomize.py` into a
folder on PYTHONPATH, beside a link named `site` to the trial's packages.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec


class TrialFinder:
    """Finds a top-level package among the trial's, before any other finder is asked."""

    site = os.path.join(os.path.dirname(__file__), "site")

    @classmethod
    def find_spec(
        cls, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        spec = None if path else PathFinder.find_spec(name, [cls.site])
        # A namespace package has no origin, and other wheels may hold more of it.
        return spec if spec and spec.origin else None


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that this one hides, if there is one."""
    sys.path.remove(os.path.dirname(__file__))
    own = sys.modules.pop(__name__)
    if find_spec(__name__):
        import_module(__name__)
    sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, TrialFinder)
    _run_hidden_sitecustomize()
