"""The executor's own certificate authority, and what it issues."""

import re
import shutil
import socket
import ssl
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, UsageError
from enginekiln.executor.address import Address, ip_of
from enginekiln.executor.layout import Layout
from enginekiln.executor.settings import Settings
from enginekiln.executor.software import Software, install_software

CLIENT_FILES = ("ca.crt", "client.crt", "client.key")
# rules/enginekiln.bazelrc imports a client's folder from here.
WORKSPACE_FOLDER = ".executor"
_AUTHORITY_DAYS, _DAYS = 3650, 730


def _create(software: Software, stem: Path, subject: str, *options: str | Path) -> None:
    software.run(
        f"make {stem.name}.crt",
        *(software.program("openssl"), "req", "-x509", "-noenc", "-subj", f"/CN={subject}"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-keyout", f"{stem}.key", "-out", f"{stem}.crt", *options),
    )


def _sign(software: Software, tls: Path, stem: Path, subject: str, *extensions: str) -> None:
    usual = ("basicConstraints=critical,CA:FALSE", "keyUsage=critical,digitalSignature")
    options = [word for extension in (*usual, *extensions) for word in ("-addext", extension)]
    authority = ("-CA", tls / "ca.crt", "-CAkey", tls / "ca.key", "-days", str(_DAYS))
    _create(software, stem, subject, *authority, *options)


def server_names(settings: Settings) -> list[str]:
    """The first is the one that clients are told."""
    listening = ip_of(settings.address.host)
    own = [] if listening and listening.is_unspecified else [settings.address.host]
    return list(dict.fromkeys([*settings.names, *own, socket.gethostname()]))


def certify_server(software: Software, tls: Path, settings: Settings) -> None:
    """The authority is made once. The server's certificate is new at each start."""
    if not tls.is_dir():
        with atomic.replacing(tls) as scratch:
            scratch.mkdir(mode=0o700)
            _create(
                software,
                scratch / "ca",
                "enginekiln executor authority",
                *("-days", str(_AUTHORITY_DAYS), "-addext", "basicConstraints=critical,CA:TRUE"),
                *("-addext", "keyUsage=critical,keyCertSign"),
            )
    names = ",".join(f"{'IP' if ip_of(name) else 'DNS'}:{name}" for name in server_names(settings))
    extensions = ("extendedKeyUsage=serverAuth", f"subjectAltName={names}")
    _sign(software, tls, tls / "server", "enginekiln executor", *extensions)


def certify_client(layout: Layout, name: str, out: Path) -> Address:
    """Write credentials for a client or worker into `out`, and return the server's address."""
    settings, tls = Settings.read(layout.folder), layout.tls
    if not (settings and settings.serves and settings.uses_tls):
        raise InputError(
            f"{layout.folder} holds no server that uses TLS. "
            "Run `enginekiln executor start --listen 0.0.0.0` first."
        )
    server = settings.address._replace(host=server_names(settings)[0])
    if not re.fullmatch(r"[\w.@-]{1,64}", name, re.ASCII):
        raise UsageError("a client's name has at most 64 letters, digits and the signs . _ @ -")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Give -o a new folder.")
    with atomic.replacing(out.absolute()) as scratch:
        scratch.mkdir(mode=0o700)
        _sign(install_software(), tls, scratch / "client", name, "extendedKeyUsage=clientAuth")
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
    """Fail here, with the cause, what a worker would retry for ever."""
    context = _client_context(credentials) if credentials else None
    try:
        with socket.create_connection(server, timeout=5) as plain:
            link = context.wrap_socket(plain, server_hostname=server.host) if context else plain
            with link:
                link.sendall(
                    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
                )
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
            "there and give --credentials that folder; if not, give none."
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
