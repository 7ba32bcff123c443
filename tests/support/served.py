"""A toy engine with a real little server, and the command line on a machine with a GPU."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from support import nvml, toy

_SOURCES = {p.name: p.read_text() for p in Path(__file__).with_name("toy_server").glob("*.py")}
KERNEL = _SOURCES["kernel.py"]
WITH_A_GPU = nvml.program([120], "import sys; from enginekiln.cli import main; sys.exit(main())")
_VLLM_MAIN = """import sys
from vllm import benchmark, server
def main():
    (benchmark if sys.argv[1] == "bench" else server).main(sys.argv[1:])
if __name__ == "__main__":
    main()
"""
_SGLANG_MAIN = "import sys\nfrom sglang import {0}\n{0}.main(sys.argv[1:])\n"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def publish_vllm(folder, version="9.0", files=None, requires=(), sdist_only=None):
    files = {f"vllm/{name}": text for name, text in _SOURCES.items()} | (files or {})
    files["vllm/entrypoints/cli/main.py"] = _VLLM_MAIN
    toy.publish(folder, version, files, requires, sdist_only)
    script = "[console_scripts]\nvllm = vllm.entrypoints.cli.main:main\n"
    files[f"vllm-{version}.dist-info/entry_points.txt"] = script
    toy.write_wheel(folder, toy.PACKAGE | toy.WHEEL_ONLY | files, "vllm", version, requires)


def publish_sglang(folder):
    files = {f"sglang/{name}": text for name, text in _SOURCES.items()}
    files["sglang/__init__.py"] = ""
    files["sglang/launch_server.py"] = _SGLANG_MAIN.format("server")
    files["sglang/bench_serving.py"] = _SGLANG_MAIN.format("benchmark")
    toy.write_wheel(folder, files, "sglang")


def kernel_diff(old, new, package="vllm"):
    assert old in KERNEL
    return toy.diff(f"{package}/kernel.py", KERNEL, KERNEL.replace(old, new))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch(port, path="/", **fields):
    body = json.dumps(fields).encode() if fields else None
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, headers)
    with _DIRECT.open(request, timeout=120) as reply:
        return json.load(reply)


def wait_for(condition, seconds=120, explain=str):
    """Returns the first true result. A refused connection or a missing file counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            if result := condition():
                return result
        time.sleep(0.05)
    raise AssertionError(f"waited in vain: {explain()}")


class Background:
    """A running command, whose output goes to a file."""

    def __init__(self, command, cwd, variables, log):
        self.path = log
        with log.open("w") as out:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=cwd, env=variables, stdout=out, stderr=out
            )

    @property
    def log(self):
        return self.path.read_text(errors="replace")

    def until_said(self, words, times=1, seconds=120):
        def has_said():
            has_ended = self.process.poll() is not None
            assert self.log.count(words) >= times or not has_ended, self.log[-8000:]
            return self.log.count(words) >= times

        wait_for(has_said, seconds, lambda: self.log[-8000:])

    def end(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(120)


@contextmanager
def in_background(command, cwd, variables, log):
    started = Background(command, cwd, variables, log)
    try:
        yield started
    finally:
        started.process.kill()
        started.process.wait()


class Machine:
    """A project on a machine with an sm120 GPU, and with a model in the folder `model`."""

    def __init__(self, project, cache):
        self.project, self.command = project, [sys.executable, "-c", WITH_A_GPU]
        project.environment["ENGINEKILN_CACHE"] = str(cache)
        project.environment.pop("CUDA_VISIBLE_DEVICES", None)
        (project.root / "home").mkdir(exist_ok=True)
        (project.root / "model").mkdir()
        (project.root / "model/config.json").write_text("{}")

    def run(self, *words, expect=0):
        done = subprocess.run(
            [*self.command, *map(str, words)],
            cwd=self.project.root,
            env=self.project.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def start(self, *words):
        root = self.project.root
        log = root / f"{os.urandom(4).hex()}.log"
        return in_background([*self.command, *words], root, self.project.environment, log)

    @property
    def launches(self):
        """The process ids of each server that was started."""
        path = self.project.root / "home/launches"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def survivors(self):
        return [pid for pids in self.launches for pid in pids if os.path.exists(f"/proc/{pid}")]
