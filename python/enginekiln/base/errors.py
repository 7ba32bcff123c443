"""Errors that users see as one message, and the exit codes they map to."""

import sys
from collections.abc import Callable


class InputError(Exception):
    """The input is at fault. The message names the cause and the fix."""

    exit_code = 1


class UsageError(InputError):
    """The command line is at fault."""

    exit_code = 2


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command, printing the failures a user can fix without a traceback."""
    try:
        return command() or 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        return 141
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        print(f"error: {subject}{error.strerror or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
