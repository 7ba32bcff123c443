"""What a killed process was writing is removed, and what a live one is writing is not."""

import os
import signal

from enginekiln.base import atomic


def test_only_the_scratch_files_of_dead_processes_are_swept(tmp_path):
    (started, starts), (never, kept_open) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            with atomic.replacing(tmp_path / "a") as file, atomic.replacing(tmp_path / "b") as tree:
                file.write_text("half")
                (tree / "inner").mkdir(parents=True)
                os.close(kept_open)
                os.close(starts)
                os.read(never, 1)
        finally:
            os._exit(1)
    os.close(starts)
    os.read(started, 1)
    atomic.write_bytes(tmp_path / "a", b"mine")
    while_it_lived = len(list(tmp_path.glob(".*.part")))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    atomic.write_bytes(tmp_path / "c", b"mine")
    assert while_it_lived == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]


def test_a_scratch_file_that_no_lock_covers_goes_only_when_it_is_old(tmp_path):
    names = [".new.0123abcd.part", ".old.0123abcd.part", ".mine.part"]
    for name in names:
        (tmp_path / name).touch()
    for name in names[1:]:
        os.utime(tmp_path / name, (0, 0))
    atomic.sweep(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [names[2], names[0]]
