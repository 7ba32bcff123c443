"""What tests and benchmarks need around a launch: a new user, and a look at the server."""

import os
from contextlib import suppress
from pathlib import Path

from enginekiln.serving.launch import RunningServer

_KEPT = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "LANG")


def user_variables(home: Path) -> dict[str, str]:
    """Those of a new user, whose environment is not even active. Every cache is under `home`."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    # The last two only keep it off the network.
    return kept | {
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "PATH": "/usr/local/nvidia/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
    }


def without_toolkit(bwrap: Path) -> list[str | Path]:
    """The start of a command that sees this machine, but for its CUDA toolkits and ninja."""
    kept = (path for path in Path("/usr/local").iterdir() if not path.name.startswith("cuda"))
    binds = [word for path in kept if path.exists() for word in ("--bind", str(path), str(path))]
    programs = filter(os.path.exists, ("/usr/bin/nvcc", "/usr/bin/ninja"))
    binds += [word for program in programs for word in ("--ro-bind", os.devnull, program)]
    return [bwrap, "--dev-bind", "/", "/", "--tmpfs", "/usr/local", *binds]


def mapped_files(server: RunningServer) -> set[str]:
    """Return the files that any of a server's processes has mapped."""
    files = set()
    for process in server.processes():
        with suppress(OSError):
            rows = Path(f"/proc/{process}/maps").read_text().splitlines()
            files |= {row.split(maxsplit=5)[-1] for row in rows}
    return files


def first_token(server: RunningServer) -> float:
    """Ask for one token, and return the seconds since the launch."""
    server.post("/v1/completions", model="model", prompt="Hello", max_tokens=1)
    return server.seconds
