"""Runs when the sandbox's Python starts: sets site-packages, and installs the import hooks."""

import os
import site
import sys
import sysconfig
from collections.abc import Collection

import _lazy_modules
import _stubs

_PACKAGE = os.environ["ENGINEKILN_PACKAGE"].split()[0]
_CALL = os.environ.get("ENGINEKILN_CALL", "")
# Every way to find site-packages gives one path, so a script that tries several edits a file once.
_SITE = os.environ["ENGINEKILN_SITE"]
sys.path[:] = [folder for folder in sys.path if not folder.endswith("-packages")] + [_SITE]
site.getsitepackages = lambda prefixes=None: [_SITE]
_get_paths = sysconfig.get_paths
sysconfig.get_paths = lambda *a, **k: _get_paths(*a, **k) | {"purelib": _SITE, "platlib": _SITE}

sys.meta_path.insert(0, _lazy_modules.Finder)
sys.meta_path.append(_stubs.Finder)

_UNAME = os.uname_result((*os.uname()[:4], os.environ["ENGINEKILN_CPU"]))
os.uname = lambda: _UNAME
# These list site-packages as a matter of course.
_LISTERS = ("importlib", "_frozen_importlib_external", "site", "compileall")
_look_up = type(os.environ).__getitem__


def _caller(skipped: Collection[str] = ()) -> str:
    """Name the package whose code has called a hook, directly or through the `skipped` ones."""
    frame = sys._getframe(2)
    while (name := str(frame.f_globals.get("__name__")).partition(".")[0]) in skipped:
        frame = frame.f_back or frame
    return name


def _variable(environment: "os._Environ[str]", name: str) -> str:
    """Look a variable up, and log one that the script asks for in vain."""
    try:
        return _look_up(environment, name)
    except KeyError:
        is_read = sys._getframe(1).f_code.co_name not in ("setdefault", "pop")
        if is_read and _caller(("os", "collections", "posixpath")) not in sys.stdlib_module_names:
            _stubs.log("variable", str(name))
        raise


type(os.environ).__getitem__ = _variable  # type: ignore[method-assign]


def _watch(event: str, arguments: tuple[object, ...]) -> None:
    """Log each attempt to reach the network, to edit the engine or to search site-packages."""
    if event == "socket.getaddrinfo" and arguments[0] not in (None, "localhost", "127.0.0.1"):
        _stubs.log("network", "python")
    elif event == "open" and _is_edit(*arguments[::2]):
        _stubs.log("edits", _CALL)
    elif event in ("os.listdir", "os.scandir"):
        is_site = os.path.abspath(str(arguments[0])) == _SITE
        if is_site and _caller() not in _LISTERS:
            _stubs.log("searches", _SITE)


def _is_edit(path: object, flags: object) -> bool:
    is_written = isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR)
    # The log may be in a folder that has the package's name, and writing it must log nothing.
    is_other = is_written and str(path) != os.environ["ENGINEKILN_LOG"]
    return bool(is_other) and f"/{_PACKAGE}/" in os.path.abspath(str(path))


sys.addaudithook(_watch)
