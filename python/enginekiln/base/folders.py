"""Where enginekiln keeps things."""

import hashlib
import os
from pathlib import Path

# The default of rules/enginekiln.bazelrc too.
USUAL_CACHE = "~/.cache/enginekiln"


def _xdg_folder(variable: str, usual: str) -> Path:
    """The specification has an empty or relative value ignored."""
    chosen = os.environ.get(variable, "")
    return Path(chosen if os.path.isabs(chosen) else Path.home() / usual, "enginekiln")


def cache_folder() -> Path:
    """Everything in it can be made again."""
    if named := os.environ.get("ENGINEKILN_CACHE"):
        return Path(named).absolute()
    choices = _xdg_folder("XDG_CACHE_HOME", ".cache"), Path(USUAL_CACHE).expanduser()
    return next((path for path in choices if (path / "repository").is_dir()), choices[0])


def state_folder() -> Path:
    return _xdg_folder("XDG_STATE_HOME", ".local/state")


def project_folder() -> Path:
    """The built-in lanes, patches and locks: an installed package's copy, or the checkout."""
    package = Path(__file__).parent.parent
    return package / "data" if (package / "data").is_dir() else package.parent.parent


def lock_path(toolchain: str) -> Path:
    return project_folder() / f"third_party/toolchains/{toolchain}.json"


def tool_folder(toolchain: str) -> Path:
    """Where this exact lock is unpacked."""
    digest = hashlib.sha256(lock_path(toolchain).read_bytes()).hexdigest()
    return cache_folder() / "tools" / f"{toolchain}-{digest[:16]}"
