"""Runs PostgreSQL, which refuses root. In a user namespace, root has another number."""

import os
import sys
from pathlib import Path

_ALIAS = 65534

if __name__ == "__main__":
    if os.geteuid() == 0:
        group = os.getegid()
        try:
            os.unshare(os.CLONE_NEWUSER)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{_ALIAS} 0 1")
            Path("/proc/self/gid_map").write_text(f"{_ALIAS} {group} 1")
        except OSError:
            sys.exit("PostgreSQL does not run as root. Start the executor as another user.")
    os.execv(sys.argv[1], sys.argv[1:])
