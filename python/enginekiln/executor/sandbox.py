"""Builds the bubblewrap sandbox in which the executor's workers run actions.

An action sees the system's folders, its inputs and its GPU. It sees no home folder, no network, and
none of the executor's own keys, data or sockets.
"""

import json
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.executor import software
from enginekiln.executor.paths import Paths
from enginekiln.fetch.bubblewrap import NoSandboxError, find_bubblewrap, first_working
from enginekiln.gpu.arch import BACKENDS

_SYSTEM = ("/bin", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/opt", "/sbin", "/sys", "/usr")
_DRIVER = [folder for backend in BACKENDS.values() for folder in backend.driver_folders]
_ISOLATION = ("--unshare-user", "--unshare-ipc", "--unshare-net", "--cap-drop", "ALL")
# CUDA needs a writable /proc. Containers often forbid a new one, so the host's is second choice.
_PROC_CHOICES = (("--unshare-pid", "--proc", "/proc"), ("--bind", "/proc", "/proc"))
_NOBODY = "65534"


class Sandbox(NamedTuple):
    command: list[str]  # The start of bubblewrap's command line. Empty if there is no sandbox.
    obstacle: str | None = None  # Why there is no sandbox, and what to do about it.

    @classmethod
    def read(cls, paths: Paths) -> "Sandbox":
        return cls(**json.loads((paths.run / "sandbox").read_text()))

    def install(self, paths: Paths) -> None:
        """Save this sandbox, and put a `bwrap` that uses it where the workers look for one."""
        atomic.write_bytes(paths.run / "sandbox", json.dumps(self._asdict()).encode())
        files = (str(paths.run / name) for name in ("confine.py", "sandbox"))
        words = shlex.join([software.program(software.PYTHON), "-I", "-S", *files])
        (paths.run / "bwrap").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (paths.run / "bwrap").chmod(0o700)
        # The data folder's name may hold a colon, which PATH cannot, so link from the sockets'.
        (paths.sockets / "bwrap").symlink_to(paths.run / "bwrap")


def _mount_options(paths: Paths) -> list[str]:
    """Return the options that mount the system read-only, and hide private folders inside it."""
    libraries = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    shown: list[Path] = []
    for path in map(Path, (*_SYSTEM, *_DRIVER, *libraries)):
        if path.exists() and not any(map(path.is_relative_to, shown)):
            shown.append(path)
    options = ["--dev", "/dev"]
    for path in shown:
        options += ["--ro-bind", str(path), str(path)]
    # A private folder may lie inside a mounted one, such as /opt.
    for secret in (paths.root, paths.sockets.resolve(), Path.home().resolve()):
        for path in shown:
            if secret.is_dir() and secret.is_relative_to(real := path.resolve()):
                options += ["--tmpfs", str(path / secret.relative_to(real))]
    return options


def find_sandbox(paths: Paths) -> Sandbox:
    """Find options that this machine allows, and prove that they hide the executor's files."""
    command = [find_bubblewrap(), *_ISOLATION, "--die-with-parent", "--new-session"]
    command += [*_mount_options(paths), "--setenv", "PATH", software.SYSTEM_PATH]
    if os.getuid() == 0:  # Root without capabilities cannot create the nested sandboxes of tests.
        command += ["--uid", _NOBODY, "--gid", _NOBODY]
    script = 'for path; do if test -e "$path"; then echo "$path is visible" >&2; exit 1; fi; done'
    secrets = (str(paths.run), f"/proc/{os.getpid()}/root{paths.run}")
    probe = ("/bin/sh", "-c", script, "sh", *secrets)
    try:
        return Sandbox(command + first_working(command, _PROC_CHOICES, *probe))
    except NoSandboxError as error:
        return Sandbox([], f"this machine allows none ({error}). Allow user namespaces")
