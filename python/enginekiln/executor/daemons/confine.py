"""Replaces `bwrap` for buildbox-run-bubblewrap, so that actions run in the executor's sandbox.

That runner makes an action's inputs the root folder, but Bazel's actions need the host's shell and
GPU driver there. So this script takes only the inputs, the working folder, the variables and the
command from the runner's arguments. Putting buildbox's plain runner inside the sandbox would not
do: it needs the cache's socket, and the cache reads any file that it is asked for.
"""

import ctypes
import glob
import json
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress

# How many operands each of bwrap's options takes.
_OPERANDS = {
    **dict.fromkeys(("--bind", "--dev-bind", "--ro-bind", "--setenv"), 2),
    **dict.fromkeys(("--chdir", "--dir", "--dev", "--proc", "--tmpfs", "--unsetenv"), 1),
    **dict.fromkeys(("--cap-add", "--cap-drop", "--gid", "--hostname", "--uid"), 1),
    "--die-with-parent": 0,
}


def _split(words: list[str]) -> tuple[dict[str, list[list[str]]], list[str]]:
    """Split bwrap's arguments into the operands of each use of each option, and the command."""
    options, at = defaultdict(list), 0
    while words[at].startswith("--") and words[at] != "--":
        count = 0 if words[at].startswith("--unshare-") else _OPERANDS.get(words[at])
        if count is None:
            sys.exit(
                f"buildbox asks for `bwrap {words[at]}`, which this enginekiln does not know. "
                "Upgrade enginekiln, or start the executor with --no-sandbox."
            )
        options[words[at]].append(words[at + 1 : at + count + 1])
        at += count + 1
    return options, words[at + (words[at] == "--") :]


def _gpu_devices() -> list[str]:
    """List the device files that the action needs, if its worker has a GPU."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return []
    # The driver makes its device files at first use, with a program that no sandbox lets run.
    if not os.path.exists("/dev/nvidia-uvm"):
        with suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuInit(0)
    return [*glob.glob("/dev/nvidia*"), *glob.glob("/dev/dxg")]


def command_line(sandbox: list[str], words: list[str]) -> list[str]:
    """Build the real bwrap command from our `sandbox` command and the runner's `words`."""
    options, command = _split(words)
    root = next(source for source, target in options["--bind"] if target == "/")
    (folder,) = options["--chdir"][0]
    # /tmp is on disk, because compilers fill it, and among the inputs, which are always removed.
    scratch = tempfile.mkdtemp(prefix=".tmp-", dir=root)
    return [
        *(sandbox[0], "--bind", scratch, "/tmp", *sandbox[1:]),
        *(word for path in _gpu_devices() for word in ("--dev-bind", path, path)),
        *("--bind", root, root, "--chdir", f"{root}/{folder}"),
        *(word for name, value in options["--setenv"] for word in ("--setenv", name, value)),
        *("--", *command),
    ]


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        line = command_line(json.load(file)["command"], sys.argv[2:])
    os.execv(line[0], line)
