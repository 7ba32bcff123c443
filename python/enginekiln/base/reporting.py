"""Writes a command's progress, notes and warnings to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum

_SECONDS_BETWEEN_LINES = 3
_ABRIDGED_LINES = 8
# Takes the amount of work that was just finished.
Advance = Callable[[int], object]


class Level(IntEnum):
    """How much a command reports."""

    QUIET = 0  # Warnings and errors only.
    NORMAL = 1  # Also steps, progress and notes.
    VERBOSE = 2  # Also each download and each program that is run.


class Display:
    """Writes whole lines, for a log. On a terminal, the CLI replaces it with one that has bars."""

    def say(self, line: str) -> None:
        sys.stderr.write(line + "\n")
        sys.stderr.flush()

    @contextmanager
    def progress(self, label: str, total: int, unit: str) -> Iterator[Advance]:
        done, last_shown = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, last_shown
            done += amount
            if time.monotonic() - last_shown > _SECONDS_BETWEEN_LINES:
                last_shown = time.monotonic()
                self.say(f"  {label}: {done:,} of {total:,} {unit}")

        # A log gets one line for a whole batch of downloads, from `fetch.store`.
        yield advance if unit != "bytes" else lambda amount: None


# The CLI sets both before it runs a command.
display = Display()
level = Level.NORMAL


def say(line: str) -> None:
    """Report a step, unless the level is QUIET."""
    if level >= Level.NORMAL:
        display.say(line)


def detail(line: str) -> None:
    """Report something only at the level VERBOSE."""
    if level >= Level.VERBOSE:
        display.say(line)


def note(text: str) -> None:
    say(f"note: {text}")


def warn(text: str) -> None:
    """Report a warning, at every level."""
    display.say(f"warning: {text}")


def abridged(lines: list[str]) -> list[str]:
    """Cut a long list of details short, unless the level is VERBOSE."""
    if level >= Level.VERBOSE or len(lines) <= 2 * _ABRIDGED_LINES:
        return lines
    more = len(lines) - _ABRIDGED_LINES
    return [*lines[:_ABRIDGED_LINES], f"... --verbose shows {more} more lines"]


def progress(label: str, total: int, unit: str) -> AbstractContextManager[Advance]:
    """Show the progress of a long step. The block calls the yielded function as work is done."""
    if level == Level.QUIET:
        return nullcontext(lambda amount: None)
    return display.progress(label, total, unit)
