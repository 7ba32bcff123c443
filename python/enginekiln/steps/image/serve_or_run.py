"""An image's entry point: `serve-or-run SERVER... -- WORDS...`.

Flags go to the server, and other words are a command. It imports nothing from enginekiln.
"""

import os
import signal
import sys

if __name__ == "__main__":
    end = sys.argv.index("--")
    server, words = sys.argv[1:end], sys.argv[end + 1 :]
    command = words if words and not words[0].startswith("-") else server + words
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would too.
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"error: cannot run {command[0]}: {error.strerror}")
