"""A real executor in a folder, and Bazel clients of a small workspace."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def runners_of(output):
    """How many actions Bazel ran in each way, less its internal ones."""
    summary = re.findall(r"^INFO: \d+ process(?:es)?: (.*)\.$", output, re.M)[-1]
    counts = {name: int(count) for count, name in re.findall(r"(\d+) ([^,]+)", summary)}
    return {name: count for name, count in counts.items() if name != "internal"}


class Executor:
    def __init__(self, folder, *options):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"grpc://{self.address}"
        self.start_words = (
            "start",
            "--listen",
            self.address,
            "--gpus",
            "none",
            "--jobs",
            2,
            *options,
        )

    def __enter__(self):
        self.run(*self.start_words)
        return self

    def __exit__(self, *_):
        self.run("stop")
        assert self.processes() == {}

    def command(self, *words):
        command = [sys.executable, "-m", "enginekiln", "executor", *words, "--dir", self.folder]
        return list(map(str, command))

    def run(self, *words, expect=0):
        result = subprocess.run(self.command(*words), capture_output=True, text=True, check=False)
        assert "Traceback" not in result.stderr, result.stderr
        assert expect in (None, result.returncode), result.stdout + result.stderr
        return result

    def status(self):
        return json.loads(self.run("status", "--json", expect=None).stdout)

    def processes(self, word=""):
        """Everything that it starts, actions too, works somewhere in its folder."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                command = (process / "cmdline").read_text().replace("\0", " ")
                if (process / "cwd").readlink().is_relative_to(self.folder) and word in command:
                    found[int(process.name)] = command
        return found

    def blobs(self):
        return list(self.folder.glob("store/cas/objects/*/*"))


class Client:
    """A workspace with the project's Bazel settings and the given BUILD file."""

    def __init__(self, root, build):
        project = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
        self.root, self.launcher = root, project / "tools/bazel"
        root.mkdir()
        shutil.copyfile(project / "rules/enginekiln.bazelrc", root / ".bazelrc")
        with (root / ".bazelrc").open("a") as settings:
            settings.write("build --disk_cache=\nstartup --host_jvm_args=-Xmx400m\n")
        shutil.copyfile(project / "tests/executor/rules.bzl", root / "rules.bzl")
        (root / "WORKSPACE").write_text(
            f"local_repository(name = 'enginekiln', path = {str(project)!r})\n"
            "load('@enginekiln//rules:repositories.bzl', 'enginekiln_dependencies')\n"
            "enginekiln_dependencies()\n"
        )
        (root / "BUILD.bazel").write_text('load(":rules.bzl", "script_test", "step")\n' + build)

    def start(self, *words):
        return subprocess.Popen(
            [sys.executable, self.launcher, *words],
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    @staticmethod
    def finish(process, succeeds=True):
        output = process.communicate(timeout=400)[0]
        assert succeeds in (None, process.returncode == 0), output
        return output

    def run(self, *words, succeeds=True):
        return self.finish(self.start(*words), succeeds)

    def output(self, name):
        return (self.root / f"bazel-bin/{name}.out").read_bytes()
