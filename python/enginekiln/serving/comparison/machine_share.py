"""Lets several tests run on one machine at once, and still measure speed undisturbed."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from enginekiln.serving.environment import environments_folder


class MachineShare:
    """Keeps other tests on this machine still while one of them measures speed."""

    def __init__(self) -> None:
        (folder := environments_folder()).mkdir(parents=True, exist_ok=True)
        self._work, self._queue = ((folder / name).open("w") for name in (".work", ".queue"))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wait for those that measure or wait to. Then work beside any others that do neither."""
        with self._work, self._queue:
            fcntl.flock(self._queue, fcntl.LOCK_EX)
            fcntl.flock(self._work, fcntl.LOCK_SH)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
            yield

    def take_whole(self) -> None:
        """Wait until all others are still, and keep them so until the block of `working` ends."""
        fcntl.flock(self._work, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._work, fcntl.LOCK_EX)
