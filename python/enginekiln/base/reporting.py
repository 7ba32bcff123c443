"""What a command says on standard error while it works."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 3


class Display:
    """Whole lines, for a log. On a terminal, the command line puts one with bars in its place."""

    def say(self, line: str) -> None:
        sys.stderr.write(line + "\n")
        sys.stderr.flush()

    @contextmanager
    def progress(self, label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
        done, shown = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, shown
            done += amount
            if time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                self.say(f"  {label}: {done:,} of {total:,} {unit}")

        yield advance


display = Display()


def say(line: str) -> None:
    display.say(line)


def note(text: str) -> None:
    say(f"note: {text}")


def warn(text: str) -> None:
    say(f"warning: {text}")
