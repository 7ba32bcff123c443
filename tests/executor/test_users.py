"""Tests that an executor with default settings serves its own user and no other."""

import os
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.executor import runners_of, wait_until

HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
OTHER_USER = 54321


@contextmanager
def acting_as(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def listening_sockets(executor):
    """Return the TCP ports and the Unix addresses on which the executor's processes listen."""
    held = set()
    for process in executor.processes():
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with suppress(FileNotFoundError):
                held.add(os.readlink(descriptor))

    def rows(table, inode):
        lines = map(str.split, Path("/proc/net", table).read_text().splitlines())
        return [row for row in lines if f"socket:[{row[inode]}]" in held]

    ports = [int(r[1][-4:], 16) for t in ("tcp", "tcp6") for r in rows(t, 9) if r[3] == "0A"]
    assert rows("udp", 9) + rows("udp6", 9) == []
    return ports, [row[7] for row in rows("unix", 6) if row[3] == "00010000"]


def answers(port):
    with socket.create_connection(("127.0.0.1", port), 30) as link, suppress(ConnectionError):
        link.sendall(HTTP2_GREETING)
        return bool(link.recv(9))
    return False


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_reaches_none_of_its_sockets(start, client):
    executor = start()
    user = client('step(name = "answer", script = "echo 42")')
    built = user.run("build", "--config=remote", f"--remote_executor={executor.url}", ":answer")
    assert (runners_of(built), user.output("answer")) == ({"remote": 1}, b"42\n")

    (port,), paths = listening_sockets(executor)
    assert executor.address.endswith(f":{port}")
    assert len(paths) >= 5  # The supervisor, PostgreSQL, Redis, BuildGrid and the workers' cache.
    assert answers(port)
    with acting_as(OTHER_USER):
        assert not answers(port)
        for path in paths:
            with socket.socket(socket.AF_UNIX) as link, pytest.raises(PermissionError):
                link.connect(path)
    log = executor.folder / "logs/gate.log"
    wait_until(lambda: f"from the user {OTHER_USER}" in log.read_text())
