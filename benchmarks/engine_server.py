"""A bundle installed as a user installs it, and the engine's own server in that environment."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

_START_SECONDS = 900
_KEPT = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "LANG")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def uv(*words: str | Path) -> None:
    subprocess.run(
        [sys.executable, "-m", "uv", "--no-config", "--offline", "--no-cache", "-q", *words],
        check=True,
    )


class Environment(NamedTuple):
    folder: Path

    @classmethod
    def install(cls, bundle: Path, folder: Path, bytecode: bool = True) -> "Environment":
        uv("venv", "--python", sys.executable, folder)
        options = ["--require-hashes", *["--compile-bytecode"] * bytecode]
        uv(
            "pip",
            "install",
            "--python",
            folder,
            *options,
            "--directory",
            bundle,
            "-r",
            "requirements.txt",
        )
        return cls(folder)

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def site(self) -> Path:
        return next(self.folder.glob("lib/python*/site-packages"))

    @property
    def engine(self) -> str:
        return "vllm" if (self.site / "vllm").is_dir() else "sglang"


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


class Server:
    def __init__(self, command: Sequence[str | Path], variables: dict[str, str], port: int) -> None:
        self.port, self.started = port, time.monotonic()
        self.lines: list[str] = []
        self.process = subprocess.Popen(
            command,
            env=variables | {"PYTHONUNBUFFERED": "1"},
            cwd=variables["HOME"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.lines.append(f"{self.seconds:6.1f}  {line}")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def log(self) -> str:
        """Each line with the seconds since the launch."""
        return "".join(self.lines)

    def post(self, path: str, **fields: object) -> Any:  # noqa: ANN401 - JSON
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            json.dumps({"model": "model", **fields}).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECT.open(request, timeout=300) as response:
            return json.load(response)

    def first_token(self) -> float:
        """Waits for it, and gives the seconds since the launch."""
        while self.process.poll() is None and self.seconds < _START_SECONDS:
            with suppress(OSError):
                self.post("/v1/completions", prompt="Hello", max_tokens=1)
                return self.seconds
            time.sleep(0.2)
        raise RuntimeError(f"the server gave no token:\n{self.log[-8000:]}")

    def mapped_files(self) -> set[str]:
        """Of all its processes."""
        files = set()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.getsid(int(process.name)) == self.process.pid:
                    files |= {
                        row.split(maxsplit=5)[-1]
                        for row in (process / "maps").read_text().splitlines()
                    }
        return files


def serving(
    environment: Environment,
    model: Path,
    variables: dict[str, str],
    before: Sequence[str | Path] = (),
) -> AbstractContextManager[Server]:
    program = environment.folder / "bin" / environment.engine
    path: list[str | Path] = [model] if environment.engine == "vllm" else ["--model-path", model]
    return started([*before, program, "serve", *path], variables)


@contextmanager
def started(command: Sequence[str | Path], variables: dict[str, str]) -> Iterator[Server]:
    """With default settings, but for the address and the model's name."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "model"]
    server = Server([*command, *address], variables, port)
    try:
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()
        # The next server needs the GPU's memory, which is free once the last process has gone.
        while server.mapped_files():
            time.sleep(0.1)
        time.sleep(2)
