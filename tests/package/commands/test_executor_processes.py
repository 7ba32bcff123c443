"""Tests the executor's sandbox, its gate, and how long a start waits, without running a server."""

import fcntl
import itertools
import os
import socket
import struct
import subprocess

import pytest
from support.runfiles import runfile

from enginekiln.base.errors import InputError
from enginekiln.executor import lifecycle, sandbox
from enginekiln.executor.daemons import confine, gate
from enginekiln.executor.paths import Paths
from enginekiln.executor.settings import Settings


@pytest.fixture
def paths(tmp_path, monkeypatch):
    if "BWRAP" in os.environ:
        monkeypatch.setenv("ENGINEKILN_BWRAP", str(runfile("BWRAP")))
    made = Paths(tmp_path / "shown/executor")
    for folder in (made.run, made.tls, made.root / "inputs/folder", tmp_path / "shown/sockets"):
        folder.mkdir(parents=True)
    (made.run / "sockets").symlink_to(tmp_path / "shown/sockets")
    return made


def act(paths, script):
    """With the words that buildbox-run-bubblewrap 1.4 gives."""
    words = ["--unshare-pid", "--die-with-parent", "--bind", str(paths.root / "inputs"), "/"]
    words += [
        "--unshare-net",
        "--hostname",
        "buildbox",
        "--chdir",
        "/folder",
        "--unshare-user",
        "--uid",
        "0",
    ]
    words += [
        "--unsetenv",
        "CUDA_VISIBLE_DEVICES",
        "--setenv",
        "GIVEN",
        "--proc",
        "--proc",
        "/proc",
        "--tmpfs",
        "/tmp",
    ]
    found = sandbox.find_sandbox(paths)
    assert found.obstacle is None
    line = confine.command_line(found.command, [*words, "/bin/sh", "-c", script])
    return subprocess.check_output(line, text=True).split()


@pytest.mark.parametrize("processes", [slice(None), slice(1, None)], ids=["new", "the host's"])
def test_the_executor_is_hidden_even_inside_a_folder_that_is_shown(paths, monkeypatch, processes):
    monkeypatch.setattr(sandbox, "_PROC_CHOICES", sandbox._PROC_CHOICES[processes])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(paths.root.parent))
    driver, outside = paths.root.with_name("libcuda.so"), paths.root.parents[1] / "private"
    files = [driver, outside, paths.tls / "ca.key", paths.sockets / "cache"]
    for path in files:
        path.touch()
    files.append(f"/proc/{os.getpid()}/root{outside}")
    script = "".join(f"test -e {path} && echo {path}\n" for path in files)
    assert act(paths, script + "echo $GIVEN | tee /tmp/file output") == [str(driver), "--proc"]
    assert (paths.root / "inputs/folder/output").read_text() == "--proc\n"


@pytest.mark.parametrize("device", ["GPU-0000", ""])
def test_only_a_gpus_worker_gets_the_devices(paths, monkeypatch, device):
    node = paths.root.parents[1] / "nvidia0"
    node.touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", device)
    monkeypatch.setattr("glob.glob", lambda pattern: [str(node)] * (pattern == "/dev/nvidia*"))
    seen = act(paths, f"test -w {node} && echo $CUDA_VISIBLE_DEVICES || echo absent")
    assert seen == [device or "absent"]


def test_a_sandbox_that_hides_nothing_is_rejected(paths, monkeypatch):
    program = paths.run / "bwrap"
    program.write_text('#!/bin/sh\nwhile [ "$1" != /bin/sh ]; do shift; done; exec "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("ENGINEKILN_BWRAP", str(program))
    found = sandbox.find_sandbox(paths)
    assert (found.command, "is visible" in found.obstacle) == ([], True)


@pytest.mark.parametrize("runners", [{}, {"buildbox-run-bubblewrap": "runner"}])
def test_workers_go_without_a_sandbox_only_on_request(paths, monkeypatch, runners):
    monkeypatch.setenv("ENGINEKILN_BWRAP", "/bin/false")
    with pytest.raises(InputError, match=r"need a sandbox, but .* or give --no-sandbox"):
        lifecycle._choose_sandbox(runners, paths, Settings())
    assert lifecycle._choose_sandbox(runners, paths, Settings(sandbox=False)).command == []


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_the_gate_knows_a_peers_user_only_while_it_is_connected(ending):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as link:
            assert gate.peer_user(link) == os.geteuid()
            if ending == "reset":
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0))
            client.close()
            assert gate.peer_user(link) is None


@pytest.fixture
def supervise(paths, monkeypatch):
    monkeypatch.setattr(lifecycle, "_IDLE_SECONDS", 0)
    started = []

    def start(work):
        # The work is a child's, as it is under the subreaper.
        script = f"({work}) & echo; wait"
        command = ["/bin/sh", "-c", script]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
        started[0].stdout.readline()
        (paths.run / "pid").write_text(str(started[0].pid))

    with (paths.run / "alive").open("w") as alive:
        fcntl.flock(alive, fcntl.LOCK_SH)
        yield start
    os.killpg(started[0].pid, 9)
    started[0].communicate()


def test_a_start_waits_for_as_long_as_a_process_works(paths, supervise):
    supervise("while :; do :; done")
    asked = itertools.count()
    lifecycle._wait_until(paths, "server", lambda: next(asked) == 12)
    assert next(asked) == 13


def test_a_start_gives_up_on_processes_that_only_wait(paths, supervise):
    supervise("sleep 600")
    with pytest.raises(InputError, match="server did not start"):
        lifecycle._wait_until(paths, "server", lambda: False)
