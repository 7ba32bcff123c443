"""Replaces `bwrap` for buildbox-run-bubblewrap, so that actions run in the executor's sandbox.

That runner makes an action's inputs the root folder, but Bazel's actions need the host's shell and
GPU driver there. So this script takes only the inputs, the working folder, the variables and the
command from the runner's arguments. Putting buildbox's plain runner inside the sandbox would not
do: it needs the cache's socket, and the cache reads any file that it is asked for.

buildbox counts only jobs, so this script also holds an action back until its memory is free.
"""

import ctypes
import fcntl
import glob
import itertools
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress

_USUAL_GB = 2  # For an action that does not say. The worker has this much for each of its jobs.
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


def reserve_memory(folder: str, total_gb: int, variables: dict[str, str]) -> None:
    """Wait for the memory that an action declares, and keep it until the action ends.

    Each GiB is a lock on a file. Actions take turns to collect theirs, so a large one gets its own.
    """
    declared = variables.get("ENGINEKILN_MEMORY_GB", "")
    wanted = min(int(declared) if declared.isdecimal() else _USUAL_GB, total_gb)
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/turn", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        while wanted:
            # A file that this process has locked already refuses a second lock too.
            taken = filter(_take, (f"{folder}/{number}" for number in range(total_gb)))
            if wanted := wanted - len(list(itertools.islice(taken, wanted))):
                time.sleep(0.1)


def _take(path: str) -> bool:
    """Lock a file for this process and the program that replaces it, unless it is locked."""
    lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return False
    os.set_inheritable(lock, True)
    return True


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
    if total := os.environ.get("ENGINEKILN_WORKER_GB"):
        given = {pair[0]: pair[1] for pair in _split(sys.argv[2:])[0]["--setenv"]}
        reserve_memory(os.path.join(os.path.dirname(sys.argv[1]), "memory"), int(total), given)
    os.execv(line[0], line)
