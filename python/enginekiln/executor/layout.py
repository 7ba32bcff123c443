"""What an executor keeps in its folder."""

from pathlib import Path
from typing import NamedTuple

from enginekiln.base.folders import state_folder


class Layout(NamedTuple):
    folder: Path

    @classmethod
    def at(cls, folder: Path | None) -> "Layout":
        """Use the given folder, or else the default one under $XDG_STATE_HOME."""
        return cls((folder or state_folder() / "executor").resolve())

    @property
    def tls(self) -> Path:
        return self.folder / "tls"

    @property
    def credentials(self) -> Path:
        return self.folder / "credentials"

    @property
    def store(self) -> Path:
        return self.folder / "store"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def run(self) -> Path:
        """What only a running executor has, made anew at each start."""
        return self.folder / "run"

    @property
    def mark(self) -> Path:
        """Says that the folder is an executor's."""
        return self.folder / ".run.lock"

    @property
    def unsettled(self) -> Path:
        """There from the first step of a start or a stop to its last, so also after a kill."""
        return self.run / "unsettled"

    @property
    def last_refusal(self) -> Path:
        """Bazel reports a failed upload without the server's reason, so the store notes it here."""
        return self.run / "refused"

    @property
    def sockets(self) -> Path:
        """A private temporary folder, as a socket's path may have only 107 bytes."""
        return (self.run / "sockets").readlink()

    @property
    def database(self) -> str:
        return f"postgresql+psycopg://grid@/postgres?host={self.sockets}"
