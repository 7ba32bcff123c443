"""Where enginekiln keeps things."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Everything in it can be made again. The default matches .bazelrc."""
    return Path(os.environ.get("ENGINEKILN_CACHE") or Path.home() / ".cache/enginekiln")


def project_folder() -> Path:
    """The built-in lanes, patches and locks: an installed package's copy, or the checkout."""
    package = Path(__file__).parent
    return package / "data" if (package / "data").is_dir() else package.parent.parent
