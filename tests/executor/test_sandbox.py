"""Tests what an action can reach. Each probe also runs with no sandbox, where it must succeed."""

import json

import pytest
from support.executor import Executor


def remote(executor):
    return ("build", "--config=remote", f"--remote_executor={executor.url}")


@pytest.mark.parametrize("confined", [True, False])
def test_an_action_sees_the_system_and_nothing_of_the_executor(start, client, tmp_path, confined):
    start("--tls").run("stop")
    executor = start("--no-tls", "--sandbox" if confined else "--no-sandbox")
    assert executor.status()["sandbox"]["on"] is confined
    sockets = (executor.folder / "run/sockets").readlink()
    (tmp_path / "private").write_text("the operator's")
    (supervisor,) = executor.processes("supervisord")
    names = ("tls/ca.key", "store/cas", "postgres/base", "redis", "worker/cas/objects", "logs")
    paths = [*(executor.folder / name for name in names), sockets / "cache", tmp_path / "private"]
    paths.append(f"/proc/{supervisor}/cwd/tls/ca.key")
    looks = [f"test -e '{path}'" for path in paths]
    looks.append(f"(: </dev/tcp/{executor.address.replace(':', '/')})")
    needs = ["rm $(mktemp -p /tmp)", "test -w /dev/shm", "test -d /sys/devices", "id -un"]
    needs.append("bwrap --dev-bind / / --tmpfs /usr/local true")
    script = "".join(
        f"if {look} >/dev/null; then echo yes; else echo no; fi\n" for look in looks + needs
    )
    user = client('step(name = "look", srcs = ["look.sh"], script = "bash $1")')
    (user.root / "look.sh").write_text(script)
    user.run(*remote(executor), ":look")
    expected = ["no" if confined else "yes"] * len(looks) + ["yes"] * len(needs)
    assert user.output("look").decode().split() == expected


def test_an_action_changes_no_cached_input_and_fetches_nothing_through_a_link(
    start, client, tmp_path
):
    executor = start()
    (tmp_path / "private").mkdir()
    for name in ("file.out", "folder.out"):
        (tmp_path / "private" / name).write_text("the operator's")
    user = client(f"""
step(name = "writer", srcs = ["input"], script = "chmod u+w $1 && echo changed >$1")
step(name = "reader", srcs = ["input", ":writer"], script = "cat $1")
step(name = "file", script = "cd bazel-out/*/bin; ln -sf {tmp_path}/private/file.out .")
step(name = "folder", script = "cd bazel-out/*; rm -r bin; ln -s {tmp_path}/private bin")
""")
    (user.root / "input").write_text("as it was")
    user.run(*remote(executor), ":reader")
    assert user.output("reader") == b"as it was"
    user.run(*remote(executor), "--remote_retries=0", "-k", ":file", ":folder", succeeds=False)
    assert b"the operator's" not in [blob.read_bytes() for blob in executor.blobs()]


def test_with_no_sandbox_it_starts_only_on_request(tmp_path, cleanup, client, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces here >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("ENGINEKILN_BWRAP", str(tmp_path / "bwrap"))
    executor = Executor(tmp_path / "executor")
    cleanup.callback(executor.__exit__)
    refusal = executor.run(*executor.start_words, expect=1).stderr
    assert "no namespaces here" in refusal
    assert "--no-sandbox" in refusal
    assert executor.processes() == {}
    started = executor.run(*executor.start_words, "--no-sandbox", "--json")
    assert "warning: actions run with no sandbox" in started.stderr
    assert not json.loads(started.stdout)["sandbox"]["on"]
    user = client('step(name = "answer", script = "echo 42")')
    user.run(*remote(executor), ":answer")
    assert user.output("answer") == b"42\n"
