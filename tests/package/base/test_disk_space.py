"""A full disk is named as such. /dev/full refuses every write as a full disk does."""

import errno
import os
import sys
from pathlib import Path

import pytest

from enginekiln.base import atomic, disk_space, processes
from enginekiln.base.errors import InputError
from enginekiln.fetch.transport import Transport

FULL = Path("/dev/full")


def test_our_own_write_names_its_folder(tmp_path):
    named = pytest.raises(InputError, match=f"the disk is full: {tmp_path}: No space")
    with named, disk_space.explained(), atomic.replacing(tmp_path / "wheel"):
        FULL.write_bytes(b"data")


def test_a_download_does_not_blame_the_network():
    session = Transport({}, retries=0)._session()
    with pytest.raises(InputError, match="the disk is full"), disk_space.explained():
        session._transfer("http://index.invalid", lambda: FULL.write_bytes(b"data"))


@pytest.mark.parametrize(
    "script",
    [
        "git hash-object --stdin >/dev/full",
        "\"$0\" -c \"open('/dev/full', 'wb', 0).write(b'1')\"",
        "echo 'error: Failed to write: No space left on device (os error 28)' >&2; false",
    ],
)
def test_another_programs_failure_is_not_left_to_the_caller(script):
    with pytest.raises(InputError, match="the disk is full"), disk_space.explained():
        processes.run(["sh", "-c", script, sys.executable], env={"PATH": os.environ["PATH"]})


def test_any_other_failure_is_left_alone():
    assert processes.run(["sh", "-c", "echo 'error: no space here' >&2; exit 3"]).returncode == 3
    with pytest.raises(PermissionError), disk_space.explained():
        raise PermissionError(13, "Permission denied")


def test_a_copy_names_its_target():
    with pytest.raises(InputError, match="the disk is full: target: "), disk_space.explained():
        raise OSError(errno.ENOSPC, "No space left on device", "source", None, "target")
