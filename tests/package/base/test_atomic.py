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


def test_a_users_files_with_similar_names_are_not_swept(tmp_path):
    names = [".mine.0123abcd.part", ".mine.live", ".mine.part"]
    for name in names:
        (tmp_path / name).touch()
    atomic.sweep(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == names
