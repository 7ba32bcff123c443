"""Stands in for `bwrap`, for buildbox-run-bubblewrap.

That runner makes an action's inputs the root folder, and Bazel's actions need the host's shell
and driver there. So this keeps the inputs, the working folder, the variables and the command, and
puts them in the executor's own sandbox. buildbox's other runner would have to be in the sandbox
itself, and with it the socket of the cache, which reads any file that it is asked for.
"""

import ctypes
import glob
import json
import os
import sys
import tempfile
from contextlib import suppress

_OPERANDS = {
    **dict.fromkeys(("--bind", "--dev-bind", "--ro-bind", "--setenv"), 2),
    **dict.fromkeys(("--chdir", "--dir", "--dev", "--proc", "--tmpfs", "--unsetenv"), 1),
    **dict.fromkeys(("--cap-add", "--cap-drop", "--gid", "--hostname", "--uid"), 1),
    "--die-with-parent": 0,
}


def _split(words: list[str]) -> tuple[list[list[str]], list[str]]:
    """The runner's options, each with its operands, and the action's command."""
    options, at = [], 0
    while words[at].startswith("--") and words[at] != "--":
        count = 0 if words[at].startswith("--unshare-") else _OPERANDS.get(words[at])
        if count is None:
            sys.exit(
                f"buildbox asks for `bwrap {words[at]}`, which this enginekiln does not know. "
                "Upgrade enginekiln, or start the executor with --no-sandbox."
            )
        options.append(words[at : at + count + 1])
        at += count + 1
    return options, words[at + (words[at] == "--") :]


def _gpu_devices() -> list[str]:
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return []
    # The driver makes its device files at first use, with a program that no sandbox lets run.
    if not os.path.exists("/dev/nvidia-uvm"):
        with suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuInit(0)
    return [*glob.glob("/dev/nvidia*"), *glob.glob("/dev/dxg")]


def command_line(sandbox: list[str], words: list[str]) -> list[str]:
    options, command = _split(words)
    root = next(option[1] for option in options if option[::2] == ["--bind", "/"])
    folder = next(option[1] for option in options if option[0] == "--chdir")
    # On disk, as compilers fill it, and among the inputs, as those are removed after any ending.
    scratch = tempfile.mkdtemp(prefix=".tmp-", dir=root)
    return [
        *(sandbox[0], "--bind", scratch, "/tmp", *sandbox[1:]),
        *(word for path in _gpu_devices() for word in ("--dev-bind", path, path)),
        *("--bind", root, root, "--chdir", f"{root}/{folder}"),
        *(word for option in options if option[0] == "--setenv" for word in option),
        *("--", *command),
    ]


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        line = command_line(json.load(file)["command"], sys.argv[2:])
    os.execv(line[0], line)
