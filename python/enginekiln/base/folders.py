"""Locates enginekiln's cache, its state, and the lanes and toolchain locks that it ships."""

import hashlib
import os
from pathlib import Path

from enginekiln.base import host
from enginekiln.base.errors import InputError

# The cache's default place. tools/bazel moves Bazel's caches away from it if the user has another.
USUAL_CACHE = "~/.cache/enginekiln"


def _xdg_folder(variable: str, usual: str) -> Path:
    """Return our folder in an XDG directory. The standard ignores a relative value."""
    chosen = os.environ.get(variable, "")
    return Path(chosen if os.path.isabs(chosen) else Path.home() / usual, "enginekiln")


def cache_folder() -> Path:
    """Return the cache. Everything in it can be downloaded or made again."""
    if named := os.environ.get("ENGINEKILN_CACHE"):
        return Path(named).absolute()
    return _xdg_folder("XDG_CACHE_HOME", ".cache")


def state_folder() -> Path:
    """Return the folder for data that cannot be made again, such as an executor's."""
    return _xdg_folder("XDG_STATE_HOME", ".local/state")


def project_folder() -> Path:
    """Return the folder of enginekiln's own data: the built-in lanes, patches and locks."""
    package = Path(__file__).parent.parent
    # An installed package has them in `data`, and a checkout at its root.
    return package / "data" if (package / "data").is_dir() else package.parent.parent


def toolchains_folder() -> Path:
    return project_folder() / "third_party/toolchains"


def lock_path(toolchain: str, cpu: str = "") -> Path:
    """Return the path of a toolchain's lock for a CPU, by default this one. It may not exist."""
    cpu = cpu or host.cpu()
    folder = "" if cpu == host.DEFAULT_CPU else cpu
    return toolchains_folder() / folder / f"{toolchain}.json"


def required_lock(name: str) -> Path:
    """Return the path of a toolchain's lock for this machine, or say how to make one."""
    if not (lock := lock_path(name)).exists():
        raise InputError(
            f"enginekiln pins no {name} for {host.cpu()} machines. Run this on {host.DEFAULT_CPU}, "
            "which can cross-compile. Or pin it in a checkout of enginekiln, with:\n"
            f"  python3 tools/relock.py {lock.relative_to(project_folder())}"
        )
    return lock


def tool_folder(lock: Path) -> Path:
    """Return the folder in the cache for the tools that a lock pins, as it is now."""
    digest = hashlib.sha256(lock.read_bytes()).hexdigest()
    return cache_folder() / "tools" / f"{lock.stem}-{digest[:16]}"
