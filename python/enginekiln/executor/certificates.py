"""Issues the executor's TLS certificates from its own authority, and tests a client's link."""

import re
import shutil
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, UsageError
from enginekiln.executor import software
from enginekiln.executor.address import Address, ip_of
from enginekiln.executor.paths import Paths
from enginekiln.executor.settings import Settings

CLIENT_FILES = ("ca.crt", "client.crt", "client.key")
# rules/enginekiln.bazelrc looks for a client's credentials in this folder of the workspace.
WORKSPACE_FOLDER = ".executor"
_AUTHORITY_DAYS, _DAYS = 3650, 730
# What an HTTP/2 client sends first: the preface, and an empty SETTINGS frame.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def _create(stem: Path, name: str, days: int, extensions: Iterable[str], *more: str | Path) -> None:
    """Write a new key to `stem.key`, and a certificate for it to `stem.crt`."""
    software.run(
        f"make {stem.name}.crt",
        *(software.program("openssl"), "req", "-x509", "-noenc", "-subj", f"/CN={name}"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-days", str(days)),
        *(word for extension in extensions for word in ("-addext", extension)),
        *("-keyout", f"{stem}.key", "-out", f"{stem}.crt", *more),
    )


def _sign(tls: Path, stem: Path, name: str, *extensions: str) -> None:
    """Create a key, and a certificate that the authority in the folder `tls` has signed."""
    usage = ("basicConstraints=critical,CA:FALSE", "keyUsage=critical,digitalSignature")
    authority = ("-CA", tls / "ca.crt", "-CAkey", tls / "ca.key")
    _create(stem, name, _DAYS, (*usage, *extensions), *authority)


def server_names(settings: Settings) -> list[str]:
    """List the names in the server's certificate. Clients are told to use the first."""
    listening = ip_of(settings.address.host)
    own = [] if listening and listening.is_unspecified else [settings.address.host]
    return list(dict.fromkeys([*settings.names, *own, socket.gethostname()]))


def certify_server(tls: Path, settings: Settings) -> None:
    """Create the authority if there is none yet, and issue a new certificate for the server."""
    if not tls.is_dir():
        with atomic.replacing(tls) as scratch:
            scratch.mkdir(mode=0o700)
            usage = ("basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
            _create(scratch / "ca", "enginekiln executor authority", _AUTHORITY_DAYS, usage)
    names = ",".join(f"{'IP' if ip_of(name) else 'DNS'}:{name}" for name in server_names(settings))
    extensions = ("extendedKeyUsage=serverAuth", f"subjectAltName={names}")
    _sign(tls, tls / "server", "enginekiln executor", *extensions)


def certify_client(paths: Paths, name: str, out: Path) -> Address:
    """Write credentials for a client or worker into `out`, and return the server's address."""
    settings, tls = Settings.read(paths.root), paths.tls
    if not (settings and settings.serves and settings.uses_tls):
        raise InputError(
            f"{paths.root} holds no server that uses TLS. "
            "Run `enginekiln executor start --listen 0.0.0.0` first."
        )
    server = settings.address._replace(host=server_names(settings)[0])
    if not re.fullmatch(r"[\w.@-]{1,64}", name, re.ASCII):
        raise UsageError("a client's name has at most 64 letters, digits and the signs . _ @ -")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Give -o a new folder.")
    with atomic.replacing(out.absolute()) as scratch:
        scratch.mkdir(mode=0o700)
        _sign(tls, scratch / "client", name, "extendedKeyUsage=clientAuth")
        shutil.copyfile(tls / "ca.crt", scratch / "ca.crt")
        flags = ("tls_certificate", "tls_client_certificate", "tls_client_key")
        files = " ".join(
            f"--{flag}={WORKSPACE_FOLDER}/{file}"
            for flag, file in zip(flags, CLIENT_FILES, strict=True)
        )
        (scratch / "bazelrc").write_text(
            f"build:remote --remote_executor=grpcs://{server} {files}\n"
            f"build:cache --remote_cache=grpcs://{server} {files}\n"
        )
        (scratch / ".gitignore").write_text("*\n")
    return server


def require_reachable(server: Address, credentials: Path | None) -> None:
    """Connect to the server once, and name the cause of a failure that a worker would retry."""
    context = _client_context(credentials) if credentials else None
    try:
        with socket.create_connection(server, timeout=5) as plain:
            link = context.wrap_socket(plain, server_hostname=server.host) if context else plain
            with link:
                link.sendall(_HTTP2_GREETING)
                # An HTTP/2 server answers with a SETTINGS frame.
                accepted = link.recv(9)[3:4] == b"\x04"
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"{server} is not the server that these credentials are for: {error.verify_message}. "
            "Use a name that the server was started with, or get new credentials from it."
        ) from None
    except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
        accepted = False
    except OSError as error:
        raise InputError(
            f"cannot reach {server}: {error.strerror or error}. Check the address, and run "
            "`enginekiln executor status` on the server."
        ) from None
    if not accepted:
        raise InputError(
            f"{server} refused the connection. If it uses TLS, run `enginekiln executor certify` "
            "there and give --credentials that folder. If not, give none, and run this as the "
            "user who started it."
        )


def _client_context(credentials: Path) -> ssl.SSLContext:
    authority, certificate, key = (credentials / name for name in CLIENT_FILES)
    try:
        context = ssl.create_default_context(cafile=authority)
        context.load_cert_chain(certificate, key)
    except OSError:
        raise InputError(
            f"{credentials} does not hold a readable {', '.join(CLIENT_FILES)}. "
            "Copy the whole folder that `enginekiln executor certify` wrote."
        ) from None
    context.set_alpn_protocols(["h2"])
    return context
