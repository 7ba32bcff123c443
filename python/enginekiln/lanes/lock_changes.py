"""Lists the packages that a new lock adds, removes or moves, so that none changes unseen."""

from typing import NamedTuple

from enginekiln.lanes.lane import Lane


class LockChange(NamedTuple):
    """One package's version before and after. It is None where the lock lacks the package."""

    cpu: str
    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        if not (self.before and self.after):
            return f"{'adds' if self.after else 'removes'} {self.name} {self.after or self.before}"
        if self.before == self.after:
            return f"takes another file of {self.name} {self.after}"
        return f"moves {self.name} from {self.before} to {self.after}"


def lock_changes(old: Lane, new: Lane) -> list[LockChange]:
    """Compare the runtimes of two locks."""
    changes = []
    for name in sorted({pin.name for pin in (*old.runtime, *new.runtime)}):
        was, now = old.pin_of(name), new.pin_of(name)
        if (was and was.sha256) != (now and now.sha256):
            changes.append(LockChange(new.cpu, name, was and was.version, now and now.version))
    return changes
