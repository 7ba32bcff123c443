"""Runs a PostgreSQL program, which refuses to run as root.

The executor, our remote execution server for Bazel, keeps its queue of actions in PostgreSQL. If
the user is root, the program runs in a user namespace where root has another user id.
"""

import os
import sys
from pathlib import Path

_NOBODY = 65534

if __name__ == "__main__":
    if os.geteuid() == 0:
        group = os.getegid()
        try:
            os.unshare(os.CLONE_NEWUSER)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{_NOBODY} 0 1")
            Path("/proc/self/gid_map").write_text(f"{_NOBODY} {group} 1")
        except OSError:
            sys.exit("PostgreSQL does not run as root. Start the executor as another user.")
    os.execv(sys.argv[1], sys.argv[1:])
