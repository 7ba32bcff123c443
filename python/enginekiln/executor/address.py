"""Parses the host and port of an executor's server, and checks that the port is free."""

import errno
import ipaddress
import re
import socket
from typing import NamedTuple

from enginekiln.base.errors import InputError, UsageError

# rules/enginekiln.bazelrc names the same port.
DEFAULT_PORT = 8980


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        pattern = r"(?:grpcs?://)?(?:\[([0-9a-fA-F:.]+)\]|(\w[\w.-]*))(?::(\d{1,5}))?"
        match = re.fullmatch(pattern, text.strip(), re.ASCII)
        if not match or not 0 < int(match[3] or DEFAULT_PORT) < 1 << 16:
            raise UsageError(f"{text!r} is not an address. Write it like 127.0.0.1:{DEFAULT_PORT}")
        return cls(match[1] or match[2], int(match[3] or DEFAULT_PORT))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether the host is loopback. Names are not resolved, as their addresses can change."""
        address = ip_of(self.host)
        return address.is_loopback if address else self.host == "localhost"

    def require_free(self) -> None:
        """Refuse an address on which this machine cannot listen now."""
        try:
            for family, *_, place in socket.getaddrinfo(
                self.host, self.port, type=socket.SOCK_STREAM
            ):
                socket.create_server(place, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(
                    f"port {self.port} is in use. Stop what holds it, or choose another with "
                    f"--listen {self._replace(port=self.port % 65535 + 1)}"
                ) from None
            raise InputError(
                f"cannot listen on {self}: {error.strerror}. Give --listen one of this "
                "machine's addresses."
            ) from None


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse an IP address. Return None for a host name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
