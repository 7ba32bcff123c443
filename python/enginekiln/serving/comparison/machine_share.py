"""Lets several tests run on one machine at once, and still measure speed undisturbed."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from enginekiln.serving.environment import environments_folder


class MachineShare:
    """A reader-writer lock: tests build and launch together, but each measures speed alone."""

    def __init__(self) -> None:
        (folder := environments_folder()).mkdir(parents=True, exist_ok=True)
        self._work, self._queue = ((folder / name).open("w") for name in (".work", ".queue"))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the lock in shared mode, once no other test measures speed or is waiting to."""
        with self._work, self._queue:
            fcntl.flock(self._queue, fcntl.LOCK_EX)
            fcntl.flock(self._work, fcntl.LOCK_SH)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
            yield

    def take_whole(self) -> None:
        """Wait for the lock in exclusive mode, and hold it until the block of `working` ends."""
        fcntl.flock(self._work, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._work, fcntl.LOCK_EX)
