"""Tells processes that are slow from processes that are stuck."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

_STATE, _PARENT, _USER_TIME, _SYSTEM_TIME = 0, 1, 11, 12


def _statuses(folder: Path) -> dict[int, list[bytes]]:
    found = {}
    with suppress(OSError):
        for entry in folder.iterdir():
            with suppress(OSError, ValueError):
                found[int(entry.name)] = (entry / "stat").read_bytes().rpartition(b")")[2].split()
    return {number: fields for number, fields in found.items() if fields}


class Activity:
    """Of one process and all below it."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._times: dict[int, tuple[bytes, bytes]] = {}

    def is_busy(self) -> bool:
        """Whether one of them runs, or waits for a core or a disk.

        CPU time would not tell: an idle server polls, and a starved one gets next to none.
        """
        processes, children = _statuses(Path("/proc")), defaultdict(list)
        for number, fields in processes.items():
            children[int(fields[_PARENT])].append(number)
        family = [self._root] if self._root in processes else []
        for number in family:
            family += children[number]
        before = self._times
        self._times = {n: (processes[n][_USER_TIME], processes[n][_SYSTEM_TIME]) for n in family}
        # Some throttles stop a process for most of each second.
        throttled = (n for n in family if processes[n][_STATE] == b"T")
        threads = (f for n in family for f in _statuses(Path(f"/proc/{n}/task")).values())
        return any(before.get(n) != self._times[n] for n in throttled) or any(
            fields[_STATE] in (b"R", b"D") for fields in threads
        )
