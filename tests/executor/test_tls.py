"""Tests that an executor with TLS admits only clients and workers that it has certified."""

import json
import shutil

from support.executor import Executor, runners_of, wait_until

BUILD = 'step(name = "answer", script = "expr 6 \\\\* 7")'


def test_only_holders_of_a_certificate_get_in(start, client, cleanup, tmp_path):
    executor = start("--tls", "--jobs", "0")
    issued = executor.run("certify", "builder", "-o", tmp_path / "credentials", "--json").stdout
    assert json.loads(issued)["server"] == executor.address
    assert (tmp_path / "credentials/client.key").stat().st_mode & 0o077 == 0
    with Executor(tmp_path / "stranger", "--tls", "--jobs", "0") as stranger:
        stranger.run("certify", "builder", "-o", tmp_path / "foreign")
    forged = shutil.copytree(tmp_path / "foreign", tmp_path / "forged")
    shutil.copyfile(tmp_path / "credentials/ca.crt", forged / "ca.crt")

    worker = Executor(tmp_path / "worker")
    cleanup.callback(worker.__exit__)
    join = ("join", executor.address, "--gpus", "none", "--jobs", "1")
    for credentials, cause in (
        ((), "refused the connection"),
        (("--credentials", forged), "refused the connection"),
        (("--credentials", tmp_path / "foreign"), "is not the server"),
    ):
        assert cause in worker.run(*join, *credentials, expect=1).stderr
    worker.run(*join, "--credentials", tmp_path / "credentials")
    wait_until(lambda: executor.status()["workers"])

    user = client(BUILD)
    build = ("build", ":answer", "--config=remote")
    trusting = f"--tls_certificate={tmp_path}/credentials/ca.crt"
    for flags in (
        [f"--remote_executor={executor.url}"],
        [f"--remote_executor=grpcs://{executor.address}", trusting],
    ):
        refusal = user.run(*build, "--remote_retries=0", *flags, succeeds=False)
        # Bazel does not always print its line on the query for capabilities.
        assert "(Exit 34): UNAVAILABLE" in refusal, refusal
    assert executor.blobs() == []

    # The server's certificate is new after a restart, and the credentials still hold.
    executor.run("stop")
    executor.run("start")
    wait_until(lambda: executor.status()["workers"])
    shutil.copytree(tmp_path / "credentials", user.root / ".executor")
    assert runners_of(user.run(*build)) == {"remote": 1}
    assert user.output("answer") == b"42\n"
