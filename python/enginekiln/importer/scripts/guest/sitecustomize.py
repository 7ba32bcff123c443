"""Gives a script's Python the engine and its requirements, where the script expects them."""

import os
import site
import sys
import sysconfig

import _lazy_modules
import _stand_ins

# Under one name, so that a script which searches in several ways edits each file once.
_SITE = os.environ["ENGINEKILN_SITE"]
sys.path[:] = [folder for folder in sys.path if not folder.endswith("-packages")] + [_SITE]
site.getsitepackages = lambda prefixes=None: [_SITE]
_get_paths = sysconfig.get_paths
sysconfig.get_paths = lambda *a, **k: _get_paths(*a, **k) | {"purelib": _SITE, "platlib": _SITE}

sys.meta_path.insert(0, _lazy_modules.Finder)
sys.meta_path.append(_stand_ins.Finder)


def _watch(event: str, arguments: tuple[object, ...]) -> None:
    """A download that fails is noted even if the script goes on without it."""
    if event == "socket.getaddrinfo" and arguments[0] not in (None, "localhost", "127.0.0.1"):
        _stand_ins.log("network", "python")


sys.addaudithook(_watch)
