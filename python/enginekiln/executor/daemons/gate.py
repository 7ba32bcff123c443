"""Listens on a loopback port, and passes only its own user's connections on to the server.

Every user of a machine can connect to a loopback port, and Bazel sends no credentials without TLS.
So the server listens on a private Unix socket, and this process asks the kernel which user owns the
other end of each connection. The arguments are the host, the port and the server's socket.
"""

import asyncio
import ipaddress
import os
import socket
import struct
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

_ESTABLISHED = "01"
_BUFFER_BYTES = 1 << 20


def _spellings(host: str, port: int) -> set[str]:
    """Write an address as /proc/net/tcp does. Java reaches IPv4 through IPv6 sockets."""
    address = ipaddress.ip_address(host)
    mapped = [ipaddress.ip_address(f"::ffff:{address}")] if address.version == 4 else []
    words = (struct.iter_unpack("=I", each.packed) for each in (address, *mapped))
    return {"".join(f"{word:08X}" for (word,) in each) + f":{port:04X}" for each in words}


def peer_user(link: socket.socket) -> int | None:
    """Return the id of the user at the other end of a local connection, or None if it is gone."""
    try:
        theirs, ours = _spellings(*link.getpeername()[:2]), _spellings(*link.getsockname()[:2])
        tables = filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6")))
        rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        # This fails if the peer has reset the connection. Its port may be another user's by now.
        link.getpeername()
    except OSError:
        return None
    for _, local, remote, state, _, _, _, user, _, inode, *_ in rows:
        # The kernel lists a closed socket, which has no inode, as root's.
        if local in theirs and remote in ours and state == _ESTABLISHED and inode != "0":
            return int(user)
    return None


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with closing(target), suppress(OSError):
        while data := await source.read(_BUFFER_BYTES):
            target.write(data)
            await target.drain()


async def _admit(server: str, request: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
    """Connect a client to the server if it is this user's, and otherwise hang up."""
    with closing(client), suppress(OSError):
        if (user := peer_user(client.get_extra_info("socket"))) == os.geteuid():
            answer, upstream = await asyncio.open_unix_connection(server, limit=_BUFFER_BYTES)
            await asyncio.gather(_copy(request, upstream), _copy(answer, client))
        elif user is not None:
            print(f"Refused a connection from the user {user}. Other users need --tls.", flush=True)


async def _serve(host: str, port: int, server: str) -> None:
    listener = await asyncio.start_server(partial(_admit, server), host, port, limit=_BUFFER_BYTES)
    await listener.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
