"""Reads /proc to tell processes that are slow from processes that are stuck."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Stat(NamedTuple):
    """The fields of /proc/PID/stat that show whether a process or a thread is working."""

    state: bytes
    parent: int
    cpu_ticks: int


def _read_stats(folder: Path) -> dict[int, _Stat]:
    """Read every process in /proc, or every thread in /proc/PID/task, by its id."""
    found = {}
    with suppress(OSError):
        for entry in folder.iterdir():
            with suppress(OSError, ValueError):
                state, parent, *rest = (entry / "stat").read_bytes().rpartition(b")")[2].split()
                found[int(entry.name)] = _Stat(state, int(parent), sum(map(int, rest[9:11])))
    return found


class Activity:
    """Watches one process and all of its descendants."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._ticks: dict[int, int] = {}

    def is_busy(self) -> bool:
        """Say whether any of the processes is running, or is waiting for a core or a disk.

        CPU time alone would not tell: an idle server polls, and a starved one gets almost none.
        """
        processes = _read_stats(Path("/proc"))
        family = [self._root] if self._root in processes else []
        for parent in family:
            family += (pid for pid, stat in processes.items() if stat.parent == parent)
        before, self._ticks = self._ticks, {pid: processes[pid].cpu_ticks for pid in family}
        # Some CPU throttles keep a process stopped for most of each second, so count its ticks.
        stopped = (pid for pid in family if processes[pid].state == b"T")
        threads = (t for pid in family for t in _read_stats(Path(f"/proc/{pid}/task")).values())
        has_advanced = any(before.get(pid) != self._ticks[pid] for pid in stopped)
        return has_advanced or any(thread.state in (b"R", b"D") for thread in threads)
