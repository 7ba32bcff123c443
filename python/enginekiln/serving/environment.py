"""Finds or creates a virtual environment, and gives the variables that a launch in it needs.

`installing` makes one hold a bundle, and `builds` makes one hold what a build graph gives.
"""

import fcntl
import hashlib
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import processes
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder, required_lock
from enginekiln.base.locking import exclusive
from enginekiln.base.text import decode
from enginekiln.engines import ENGINES
from enginekiln.engines.engine import Engine
from enginekiln.fetch.pin import read_lock
from enginekiln.lanes.lane import workspace_root
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.wheels import install_record

_OWN_PYTHON = "{}.{}".format(*sys.version_info)
# With these, Python would load other packages or other bytecode than the environment's.
_DROPPED = ("PYTHONHOME", "PYTHONPATH", "PYTHONPYCACHEPREFIX")
_COMPILERS = "compilers"  # The folder of the pinned tools in which they have their usual names.


class Environment(NamedTuple):
    """A virtual environment. `tools` is the folder of `pinned_tools`, if launches are to use it."""

    folder: Path
    tools: Path | None = None
    # Whether its unpatched packages are read-only hard links, which our other environments share.
    is_shared: bool = False
    has_pip: bool = False  # Whether a new one gets pip.

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def site(self) -> Path:
        return next(self.folder.glob("lib/python*/site-packages"))

    @property
    def engine(self) -> Engine:
        """The installed engine that has a server."""
        for engine in ENGINES.values():
            if engine.server and any(self.site.glob(f"{engine.name}-*.dist-info")):
                return engine
        raise InputError(f"{self.folder} has no engine with a server. Name an engine, or its lane.")

    def variables(self, given: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return all variables of a launch: the `given` ones, or else ours, with this active."""
        given = os.environ if given is None else given
        compilers = [self.tools / _COMPILERS] if self.tools else []
        path = [self.folder / "bin", *compilers, given.get("PATH", os.defpath)]
        variables = {name: value for name, value in given.items() if name not in _DROPPED} | {
            "PATH": os.pathsep.join(map(str, path)),
            "VIRTUAL_ENV": str(self.folder),
            "PYTHONSAFEPATH": "1",  # The working folder may be a checkout of the engine.
        }
        if self.tools:  # The pinned OpenSSL looks for certificates where it was built.
            stores = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
            pinned = str(self.tools / "ssl/cacert.pem")
            variables.setdefault("SSL_CERT_FILE", next(filter(os.path.exists, stores), pinned))
        return variables

    def set_up(self, python: str) -> None:
        """Create the environment for a Python version, such as 3.12, or check the one there."""
        is_ours = (self.folder / install_record.FILE).exists()
        sites = sorted(self.folder.glob("lib/python*/site-packages"))
        if not is_ours and not (self.folder / "pyvenv.cfg").exists() and _has_files(self.folder):
            raise InputError(
                f"{self.folder} has other files, and is no virtual environment. Name one that is, "
                "or a new folder."
            )
        if sites and (found := sites[0].parent.name.removeprefix("python")) != python:
            raise InputError(
                f"{self.folder} has Python {found}, and this build is for Python {python}. Name an "
                "environment of that Python, or a new folder."
            )
        # An interpreter that has gone or moved, as after `cache prune`, is linked anew.
        is_usable = sites and self.python.exists()
        if is_usable and self.tools and python == DEFAULT_PYTHON:
            is_usable = self.python.resolve().is_relative_to(self.tools.resolve())
        if not is_usable:
            interpreter = self._interpreter(python)
            install_record.InstallRecord.read(self.folder).write(self.folder)
            uv("venv", "--no-cache", "--allow-existing", "--python", interpreter, self.folder)
            if self.has_pip:
                self._add_pip()

    def _interpreter(self, python: str) -> Path:
        if python == DEFAULT_PYTHON and (self.tools or python != _OWN_PYTHON):
            return (self.tools or pinned_tools()) / f"bin/python{python}"
        if python == _OWN_PYTHON:
            return Path(sys.executable)
        raise InputError(
            f"this build is for Python {python}, and enginekiln pins {DEFAULT_PYTHON}. Create an "
            f"environment with `python{python} -m venv ENV`, and use `enginekiln install`."
        )

    def _add_pip(self) -> None:
        """Install the pip that our Python ships, if any, so that `pip` there is not another's."""
        bundled = Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled")
        if any(bundled.glob("pip-*.whl")) and not (self.site / "pip").exists():
            options = ("--no-cache", "--no-index", "--no-installer-metadata", "--find-links=.")
            uv("pip", "install", "--python", self.python, *options, "pip", cwd=bundled)


def _has_files(folder: Path) -> bool:
    """Say whether a folder has anything but what an interrupted write of our record leaves."""
    return any(install_record.FILE not in path.name for path in folder.glob("*"))


def uv(*words: str | Path, cwd: Path | None = None, stdin: str = "") -> None:
    """Run uv with no network, and with none of the user's settings."""
    from uv import find_uv_bin  # noqa: PLC0415 - an install after an edit runs no uv

    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    command = [find_uv_bin(), "--no-config", "--offline", "--quiet", *words]
    done = processes.run(command, cwd=cwd, env=variables, stdin=stdin.encode())
    if done.returncode:
        raise InputError(f"`uv {words[0]}` failed:\n{decode(done.stderr).strip()}")


def pinned_tools() -> Path:
    """Install the Python and the C and C++ compilers that images have, and return their folder."""
    from enginekiln.fetch.toolchains import relocate_gcc, unpacked  # noqa: PLC0415 - slow

    def finish(prefix: Path) -> None:
        from enginekiln.steps.image.system import COMPILERS  # noqa: PLC0415

        relocate_gcc(prefix)
        (gcc,) = prefix.glob("bin/*-conda-linux-gnu-gcc")
        (prefix / _COMPILERS).mkdir()
        for name, program in COMPILERS.items():
            target = f"../bin/{gcc.name.removesuffix('gcc')}{program}"
            (prefix / _COMPILERS / name).symlink_to(target)

    # OpenCV links to libxcb, which few servers have. Our Python finds the libraries beside it.
    tools = read_lock(required_lock("image_tools"))
    xcb = [pin for pin in tools if pin.name.startswith(("libxcb", "xorg-"))]
    return unpacked(required_lock("image"), finish=finish, also=xcb)


def environments_folder() -> Path:
    return cache_folder() / "environments"


def workspace_folder() -> Path:
    """Return the folder of this workspace's environments. Another may use the same lane names."""
    root = os.fsencode((workspace_root() or Path()).resolve())
    return environments_folder() / hashlib.sha256(root).hexdigest()[:8]


@contextmanager
def reserved_environment(name: str, build: str = "") -> Iterator[Environment]:
    """Yield the environment in our cache for a lane or recipe. It may not exist yet.

    A command that asks for it before the block ends gets a second one, unless both give the same
    `build`, which is their promise to install the same.
    """
    parent, tools = workspace_folder(), pinned_tools()
    with ExitStack() as stack:
        with exclusive(parent / "all"):
            for number in itertools.count(1):
                folder = parent / (name if number == 1 else f"{name}.{number}")
                lock = stack.enter_context((parent / f".{folder.name}.users").open("a+"))
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    lock.truncate(0)
                    print(build, end="", file=lock, flush=True)
                    break
                if build and Path(lock.name).read_text() == build:
                    break
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield Environment(folder, tools, is_shared=True)
