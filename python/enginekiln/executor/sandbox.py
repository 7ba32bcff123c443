"""What an action sees: the system, its inputs and its GPU. No home, network or executor."""

import json
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.executor.layout import Layout
from enginekiln.executor.software import SYSTEM_PATH, Software
from enginekiln.fetch.bubblewrap import NoSandboxError, find_bubblewrap, first_working

_SYSTEM = ("/bin", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/opt", "/sbin", "/sys", "/usr")
_DRIVER = ("/run/nvidia", "/run/nvidia-persistenced", "/run/opengl-driver")
_ISOLATION = ("--unshare-user", "--unshare-ipc", "--unshare-net", "--cap-drop", "ALL")
# Containers often forbid a new /proc, and CUDA needs one that it can write to.
_PROCESSES = (("--unshare-pid", "--proc", "/proc"), ("--bind", "/proc", "/proc"))
_NOBODY = "65534"


class Sandbox(NamedTuple):
    command: list[str]  # The start of a command line, or empty.
    obstacle: str | None = None

    @classmethod
    def read(cls, layout: Layout) -> "Sandbox":
        try:
            return cls(**json.loads((layout.run / "sandbox").read_text()))
        except FileNotFoundError:
            return cls([], "an earlier enginekiln started this executor. Stop it and start it")

    def install(self, software: Software, layout: Layout) -> None:
        """Put `bwrap` where the workers look for it."""
        atomic.write_bytes(layout.run / "sandbox", json.dumps(self._asdict()).encode())
        files = (str(layout.run / name) for name in ("confine.py", "sandbox"))
        words = shlex.join([*software.python, "-S", *files])
        (layout.run / "bwrap").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (layout.run / "bwrap").chmod(0o700)
        # PATH cannot hold every folder's name.
        (layout.sockets / "bwrap").symlink_to(layout.run / "bwrap")


def _view(layout: Layout) -> list[str]:
    libraries = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    shown: list[Path] = []
    for path in map(Path, (*_SYSTEM, *_DRIVER, *libraries)):
        if path.exists() and not any(map(path.is_relative_to, shown)):
            shown.append(path)
    options = ["--dev", "/dev"]
    for path in shown:
        options += ["--ro-bind", str(path), str(path)]
    # These may lie in a folder that is shown, such as /opt.
    for secret in (layout.folder, layout.sockets.resolve(), Path.home().resolve()):
        for path in shown:
            if secret.is_dir() and secret.is_relative_to(real := path.resolve()):
                options += ["--tmpfs", str(path / secret.relative_to(real))]
    return options


def find_sandbox(layout: Layout) -> Sandbox:
    """The first form that this machine allows, and that does hide the executor."""
    command = [find_bubblewrap(), *_ISOLATION, "--die-with-parent", "--new-session", *_view(layout)]
    command += ["--setenv", "PATH", SYSTEM_PATH]
    if os.getuid() == 0:  # Root without its rights cannot make the sandboxes that tests make.
        command += ["--uid", _NOBODY, "--gid", _NOBODY]
    script = 'for path; do if test -e "$path"; then echo "$path is visible" >&2; exit 1; fi; done'
    secrets = (str(layout.run), f"/proc/{os.getpid()}/root{layout.run}")
    probe = ("/bin/sh", "-c", script, "sh", *secrets)
    try:
        return Sandbox(command + first_working(command, _PROCESSES, *probe))
    except NoSandboxError as error:
        return Sandbox([], f"this machine allows none ({error}). Allow user namespaces")
