"""The executor's sandbox and its patience, with no server."""

import fcntl
import itertools
import os
import subprocess

import pytest
from support.runfiles import runfile

from enginekiln.base.errors import InputError
from enginekiln.executor import sandbox, stack
from enginekiln.executor.daemons import confine
from enginekiln.executor.layout import Layout


@pytest.fixture
def layout(tmp_path, monkeypatch):
    if "BWRAP" in os.environ:
        monkeypatch.setenv("ENGINEKILN_BWRAP", str(runfile("BWRAP")))
    made = Layout(tmp_path / "shown/executor")
    for folder in (made.run, made.tls, made.folder / "inputs/folder", tmp_path / "shown/sockets"):
        folder.mkdir(parents=True)
    (made.run / "sockets").symlink_to(tmp_path / "shown/sockets")
    return made


def act(layout, script):
    """With the words that buildbox-run-bubblewrap 1.4 gives."""
    words = ["--unshare-pid", "--die-with-parent", "--bind", str(layout.folder / "inputs"), "/"]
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
    found = sandbox.find_sandbox(layout)
    assert found.obstacle is None
    line = confine.command_line(found.command, [*words, "/bin/sh", "-c", script])
    return subprocess.check_output(line, text=True).split()


@pytest.mark.parametrize("processes", [slice(None), slice(1, None)], ids=["new", "the host's"])
def test_the_executor_is_hidden_even_inside_a_folder_that_is_shown(layout, monkeypatch, processes):
    monkeypatch.setattr(sandbox, "_PROCESSES", sandbox._PROCESSES[processes])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(layout.folder.parent))
    driver, outside = layout.folder.with_name("libcuda.so"), layout.folder.parents[1] / "private"
    paths = [driver, outside, layout.tls / "ca.key", layout.sockets / "cache"]
    for path in paths:
        path.touch()
    paths.append(f"/proc/{os.getpid()}/root{outside}")
    script = "".join(f"test -e {path} && echo {path}\n" for path in paths)
    assert act(layout, script + "echo $GIVEN | tee /tmp/file output") == [str(driver), "--proc"]
    assert (layout.folder / "inputs/folder/output").read_text() == "--proc\n"


@pytest.mark.parametrize("device", ["GPU-0000", ""])
def test_only_a_gpus_worker_gets_the_devices(layout, monkeypatch, device):
    node = layout.folder.parents[1] / "nvidia0"
    node.touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", device)
    monkeypatch.setattr("glob.glob", lambda pattern: [str(node)] * (pattern == "/dev/nvidia*"))
    seen = act(layout, f"test -w {node} && echo $CUDA_VISIBLE_DEVICES || echo absent")
    assert seen == [device or "absent"]


def test_a_sandbox_that_hides_nothing_is_not_taken_for_one(layout, monkeypatch):
    program = layout.run / "bwrap"
    program.write_text('#!/bin/sh\nwhile [ "$1" != /bin/sh ]; do shift; done; exec "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("ENGINEKILN_BWRAP", str(program))
    found = sandbox.find_sandbox(layout)
    assert (found.command, "is visible" in found.obstacle) == ([], True)


@pytest.fixture
def supervise(layout, monkeypatch):
    monkeypatch.setattr(stack, "_IDLE_SECONDS", 0)
    started = []

    def start(work):
        # The work is a child's, as a keeper's program is.
        script = f"({work}) & echo; wait"
        command = ["/bin/sh", "-c", script]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
        started[0].stdout.readline()
        (layout.run / "pid").write_text(str(started[0].pid))

    with (layout.run / "alive").open("w") as alive:
        fcntl.flock(alive, fcntl.LOCK_SH)
        yield start
    os.killpg(started[0].pid, 9)
    started[0].communicate()


def test_a_start_waits_for_as_long_as_a_process_works(layout, supervise):
    supervise("while :; do :; done")
    asked = itertools.count()
    stack._await(layout, "server", lambda: next(asked) == 12)
    assert next(asked) == 13


def test_a_start_gives_up_on_processes_that_only_wait(layout, supervise):
    supervise("sleep 600")
    with pytest.raises(InputError, match="server did not start"):
        stack._await(layout, "server", lambda: False)
