"""Runs when the sandbox's Python starts: sets site-packages, and installs the import hooks."""

import os
import site
import sys
import sysconfig

import _lazy_modules
import _stubs

_PACKAGE = os.environ["ENGINEKILN_PACKAGE"].split()[0]
# Every way to find site-packages gives one path, so a script that tries several edits a file once.
_SITE = os.environ["ENGINEKILN_SITE"]
sys.path[:] = [folder for folder in sys.path if not folder.endswith("-packages")] + [_SITE]
site.getsitepackages = lambda prefixes=None: [_SITE]
_get_paths = sysconfig.get_paths
sysconfig.get_paths = lambda *a, **k: _get_paths(*a, **k) | {"purelib": _SITE, "platlib": _SITE}

sys.meta_path.insert(0, _lazy_modules.Finder)
sys.meta_path.append(_stubs.Finder)


def _watch(event: str, arguments: tuple[object, ...]) -> None:
    """Log each attempt to reach the network or to edit the engine, whatever comes of it."""
    if event == "socket.getaddrinfo" and arguments[0] not in (None, "localhost", "127.0.0.1"):
        _stubs.log("network", "python")
    elif event == "open" and _is_edit(*arguments[::2]):
        _stubs.log("edits", os.environ.get("ENGINEKILN_CALL", ""))


def _is_edit(path: object, flags: object) -> bool:
    is_written = isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR)
    # The log may be in a folder that has the package's name, and writing it must log nothing.
    is_other = is_written and str(path) != os.environ["ENGINEKILN_LOG"]
    return bool(is_other) and f"/{_PACKAGE}/" in os.path.abspath(str(path))


sys.addaudithook(_watch)
