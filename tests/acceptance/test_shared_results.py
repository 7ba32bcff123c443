"""Both kinds of wheel, through the real executor and through the disk cache."""

import sys
import time

import pytest
from support.executor import Executor

TARGETS = ("//:vllm_wheel_sm120", "//:yue2_kernels_wheel_sm120")


@pytest.fixture
def executor(tmp_path):
    with Executor(tmp_path / "executor") as started:
        yield started


def test_remote_and_cached_wheels_have_the_local_bytes(clone, executor, tmp_path, capsys):
    disk = [f"--disk_cache={tmp_path / 'actions'}"]
    remote = ["--config=remote", f"--remote_executor={executor.url}"]
    reader = ["--config=cache-readonly", f"--remote_cache={executor.url}"]
    wheels = []
    for name, flags, runner in (
        ("local", disk, "linux-sandbox"),
        ("disk cache", disk, "disk cache hit"),
        ("remote", remote, "remote"),
        ("remote again", remote, "remote cache hit"),
        ("cache only", reader, "remote cache hit"),
    ):
        checkout = clone(name, cached=False)
        checkout.run("tools/bazel", "build", "--nobuild", *TARGETS)
        started = time.monotonic()
        runners = checkout.runners(*TARGETS, *flags)
        with capsys.disabled():
            print(f"\n{name}: {time.monotonic() - started:.0f} s, {runners}", file=sys.stderr)
        assert runners.keys() - {"processwrapper-sandbox"} <= {runner}
        outputs = [checkout.build(target, *flags) for target in TARGETS]
        # The YuE2 target is a folder that holds its wheel.
        wheels.append([next(path.glob("*.whl"), path).read_bytes() for path in outputs])
        checkout.run("tools/bazel", "shutdown")
    assert all(built == wheels[0] for built in wheels)
