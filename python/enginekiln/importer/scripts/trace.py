"""Runs a command under strace, and lists the paths that its processes have used or looked for."""

import os
import posixpath
import re
import shutil
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.folders import lock_path
from enginekiln.fetch.toolchains import installed
from enginekiln.importer.scripts.layouts import RUN_FOLDER

END = f"{RUN_FOLDER}/end"  # Nothing counts after a process has looked for this path.
# `-xx` writes all text in hex, and `-y` adds the path to each file descriptor.
_OPTIONS = ["-f", "-qq", "-y", "-xx", "-s", "200", "--seccomp-bpf", "-e", "signal=none"]
_OPTIONS += ["-e", "status=successful,failed", "-e", "trace=%file,getdents64"]
_CALL = re.compile(r"(\d+) +(\w+)\((.*)\) += (?:-1 (\w+))?")
_HEX = r"([\\x0-9a-f]*)"
_PATH = re.compile(rf'(?:(AT_FDCWD|\d+)<{_HEX}>, )?"{_HEX}"')
_CHANGES = re.compile(r"rename|(sym|un)?link|mkdir|rmdir|f?chmod|truncate|creat")


class Use(Enum):
    LOOK = auto()  # As `test -e` does.
    READ = auto()
    WRITE = auto()  # This includes making, moving and removing a path.
    APPEND = auto()
    LIST = auto()
    RUN = auto()


class Access(NamedTuple):
    """One use of a path."""

    path: str
    use: Use
    error: str  # Such as ENOENT. Empty if the call worked.
    process: int
    command: tuple[str, ...]  # That of the process. Empty for a fork, such as a subshell.

    @property
    def is_a_probe(self) -> bool:
        """Whether it is only the sandbox's own search for the files that a diff names."""
        return any(word.endswith("_appliers.py") for word in self.command[:3])


def command(log: Path, traced: list[str]) -> list[str]:
    """Return the command line that runs `traced`, and writes its trace to `log`."""
    program = os.environ.get("ENGINEKILN_STRACE") or shutil.which("strace")
    if not (program or lock_path("strace").exists()):
        raise InputError("scripts are watched with strace. Install your distribution's package.")
    program = os.path.abspath(program or installed("strace") / "bin/strace")
    log.write_bytes(b"")
    return [program, *_OPTIONS, "-o", str(log), "--", *traced]


def _text(written: str) -> str:
    return os.fsdecode(bytes.fromhex(written.replace("\\x", "")))


def _use(call: str, arguments: str) -> Use:
    if call.startswith("open"):
        if "O_APPEND" in arguments:
            return Use.APPEND
        return Use.READ if "O_RDONLY" in arguments else Use.WRITE
    return Use.RUN if call == "execve" else Use.WRITE if _CHANGES.match(call) else Use.LOOK


def read(log: Path, folder: str) -> list[Access]:
    """Parse the trace of a sandbox, from the start of the first program inside it.

    `folder` is that program's working folder.
    """
    found: list[Access] = []
    commands: dict[int, tuple[str, ...]] = {}
    folders: dict[int, str] = {}  # A new process is taken to be in the folder that was seen last.
    with log.open(errors="replace") as lines:
        for number, call, arguments, error in (m.groups("") for m in map(_CALL.match, lines) if m):
            process, paths = int(number), _PATH.findall(arguments)
            if call == "execve" and not error:
                commands[process] = tuple(_text(word) for _, _, word in paths[1:])
            if len(commands) < 2 or call == "getcwd":  # The first program is the sandbox itself.
                continue
            use = _use(call, arguments)
            if call == "getdents64":
                use, paths = (
                    Use.LIST,
                    [("", "", name) for name in re.findall(f"<{_HEX}>", arguments)],
                )
            elif not call.startswith("rename"):
                paths = paths[-1:] if call.startswith(("symlink", "link")) else paths[:1]
            for descriptor, start, name in (path for path in paths if path[2]):
                if descriptor == "AT_FDCWD":
                    folder = folders[process] = _text(start)
                base = _text(start) or folders.get(process, folder)
                if (path := posixpath.normpath(posixpath.join(base, _text(name)))) == END:
                    return found
                if call == "chdir" and not error:
                    folder = folders[process] = path
                found.append(Access(path, use, error, process, commands.get(process, ())))
    return found
