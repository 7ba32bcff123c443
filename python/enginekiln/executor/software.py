"""The pinned programs that an executor runs, on a Python of their own."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.fetch.toolchains import installed

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


class Software(NamedTuple):
    prefix: Path

    def program(self, name: str) -> str:
        return str(self.prefix / "bin" / name)

    @property
    def python(self) -> list[str]:
        return [self.program("python3.13"), "-I"]

    @property
    def environment(self) -> dict[str, str]:
        """None of the user's: actions inherit it, and gRPC would follow a proxy variable."""
        return {"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", "OPENSSL_CONF": "/dev/null"}

    def run(
        self,
        what: str,
        *command: str | Path,
        folder: Path | None = None,
        stdin: int = subprocess.DEVNULL,
    ) -> str:
        result = subprocess.run(
            command,
            stdin=stdin,
            cwd=folder,
            env=self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            output = (result.stdout + result.stderr).strip().splitlines()[-8:]
            raise InputError("\n  ".join([f"cannot {what}:", *output]))
        return result.stdout


def install_software() -> Software:
    return Software(installed("executor", site="lib/python3.13/site-packages"))
