"""Tests what `enginekiln executor` refuses before it downloads or starts anything."""

import socket

import pytest


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["start", "--listen", "a b"], 2, "is not an address"),
        (["start", "--listen", "127.0.0.1:99999"], 2, "is not an address"),
        (["start", "--store", "lots"], 2, "is not a size"),
        (["start", "--jobs=-1"], 2, "takes a count"),
        (["start", "--gpus", "turing"], 2, "unknown architecture"),
        (["join", "127.0.0.1", "--gpus", "none"], 1, "no GPU to offer"),
        (["join", "builds.invalid", "--gpus", "sm90"], 1, "needs TLS"),
        (["join", "127.0.0.1", "--jobs", "1", "--credentials", "index"], 1, "does not hold"),
        (["certify", "me", "-o", "me"], 1, "no server that uses TLS"),
    ],
)
def test_bad_input_names_its_cause(project, words, code, cause):
    assert cause in project.run("executor", *words, "--dir", "state", expect=code).stderr
    assert not (project.root / "cache").exists()


def test_a_busy_port_and_an_absent_server_are_named(project):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = "{}:{}".format(*holder.getsockname())
        assert "is in use" in project.run("executor", "start", "--listen", address, expect=1).stderr
    refusal = project.run("executor", "join", address, "--jobs", "1", expect=1).stderr
    assert f"cannot reach {address}" in refusal


def test_a_folder_with_other_files_is_left_alone(project):
    (project.root / "mine/run").mkdir(parents=True)
    assert "other files" in project.run("executor", "start", "--dir", "mine", expect=1).stderr
    assert "No executor runs" in project.run("executor", "stop", "--dir", "mine").stdout
    assert "No executor runs" in project.run("executor", "status", "--dir", "mine", expect=1).stdout
    assert [path.name for path in (project.root / "mine").iterdir()] == ["run"]
