"""Defines the errors that users see as a message with no traceback, and their exit codes."""

import sys
from collections.abc import Callable


class InputError(Exception):
    """The input is at fault. The message names the cause and the fix."""

    exit_code = 1


class UsageError(InputError):
    """The command line is at fault."""

    exit_code = 2


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command and return its exit code. Print any failure that the user can fix."""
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
