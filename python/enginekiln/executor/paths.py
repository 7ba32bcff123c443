"""Names the files and folders inside an executor's data folder."""

from pathlib import Path

from enginekiln.base.folders import state_folder


class Paths:
    def __init__(self, root: Path | None) -> None:
        """Use the folder `root`, or else the default one under $XDG_STATE_HOME."""
        self.root = (root or state_folder() / "executor").resolve()
        self.tls = self.root / "tls"  # A server's certificate authority and its own certificate.
        self.credentials = self.root / "credentials"  # A joined worker's certificate.
        self.store = self.root / "store"
        self.logs = self.root / "logs"
        self.marker = self.root / ".run.lock"  # Shows that the folder belongs to an executor.
        self.run = self.root / "run"  # The files of a running executor, made anew at each start.
        # Exists from the first step of a start or a stop to its last, and so also after a kill.
        self.in_transition = self.run / "unsettled"
        # Bazel reports a failed upload without the server's reason, so the store writes it here.
        self.last_refusal = self.run / "refused"

    @property
    def sockets(self) -> Path:
        """The folder of the sockets. It is elsewhere, as a socket's path has only 107 bytes."""
        return (self.run / "sockets").readlink()

    @property
    def database_url(self) -> str:
        return f"postgresql+psycopg://grid@/postgres?host={self.sockets}"
