"""Downloads, from a server on loopback that the test starts."""

import base64
import hashlib
import http.server
import os
import ssl
import sys
import threading
from pathlib import Path

import pytest
import trustme
from support import toy

from enginekiln.base import document, host, reporting
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.fetch import bootstrap, store
from enginekiln.fetch.conda_client import conda_client
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import _ask_pip

DATA = bytes(range(256)) * 400
PIN = Pin("Some_Thing", "1", "some_thing-1.tar.gz", hashlib.sha256(DATA).hexdigest())


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        if server.login and self.headers["Authorization"] != server.login:
            return self.send_error(401)
        if self.path.endswith("/simple/some-thing/"):
            return self._send(200, f'<a href="../../files/{PIN.file}#sha256=0">x</a>'.encode())
        if not self.path.endswith(PIN.file):
            return self.send_error(404)
        fault = server.faults.pop(0) if server.faults else None
        if fault == "busy":
            return self.send_error(503)
        start = int((self.headers["Range"] or "bytes=0-")[6:-1])
        body = server.data[start:]
        return self._send(206 if start else 200, body, 1000 if fault == "cut" else None)

    def _send(self, status, body, cut=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "CONDA")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ENGINEKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_RETRIES", "2")
    monkeypatch.setattr(bootstrap, "load_libraries", lambda: None)
    _ask_pip.cache_clear()
    conda_client.cache_clear()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.faults, server.data, server.login = [], [], DATA, None

    def start(authority=None, login=""):
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url = f"http{'s' if authority else ''}://{login}127.0.0.1:{server.server_port}"
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
        return server

    yield start
    server.shutdown()
    server.server_close()


def cached_files(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_file_is_downloaded_once_and_again_if_the_cache_rots(serve):
    server = serve()
    path = store.fetch(PIN)
    assert store.fetch(PIN).read_bytes() == DATA
    assert len(server.requests) == 2
    path.write_bytes(b"rot")
    assert store.fetch(PIN).read_bytes() == DATA


@pytest.mark.parametrize(("level", "lines"), [("QUIET", 0), ("NORMAL", 1), ("VERBOSE", 4)])
def test_a_batch_of_downloads_is_one_line_of_a_log(site, monkeypatch, capsys, level, lines):
    files = {f"{name}-1-py3-none-any.whl": name.encode() for name in "abc"}
    server = site({f"/{file}": (200, {}, data) for file, data in files.items()})
    pins = [
        Pin(
            "x",
            "1",
            file,
            hashlib.sha256(data).hexdigest(),
            origin="url",
            location=f"{server.url}/{file}",
        )
        for file, data in files.items()
    ]
    _ask_pip.cache_clear()
    _ask_pip()
    monkeypatch.setattr(reporting, "level", reporting.Level[level])
    assert [path.read_bytes() for path in store.fetch_all(pins)] == list(files.values())
    assert len(capsys.readouterr().err.splitlines()) == lines


def test_pip_downloads_the_bootstrap_by_hash_whatever_the_users_constraints(
    site, monkeypatch, tmp_path
):
    wheel = toy.write_wheel(tmp_path, {"booted.py": ""}, "booted", "1.0", cpu=host.cpu())
    pin = Pin.of_wheel(wheel.name)._replace(sha256=sha256_of(wheel))
    (tmp_path / "constraints.txt").write_text("booted>1")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraints.txt"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(bootstrap, "required_lock", lambda _: tmp_path / "lock.json")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(pin):
        (tmp_path / "lock.json").write_bytes(document.render({"packages": [pin.fields()]}))
        bootstrap.load_libraries.__wrapped__()

    with pytest.raises(InputError, match="cannot download enginekiln's own libraries"):
        load(pin._replace(sha256="0" * 64))
    load(pin)
    assert Path(sys.path[0], "booted.py").is_file()


def test_a_failing_download_is_retried_and_resumed(serve):
    server = serve()
    server.faults = ["busy", "cut"]
    assert store.fetch(PIN).read_bytes() == DATA
    assert server.requests[-1][1] == "bytes=1000-"


def test_a_download_that_stays_cut_off_leaves_nothing(serve, tmp_path):
    serve().faults = ["cut"] * 9
    with pytest.raises(InputError, match=rf"(?s){PIN.file}.*IncompleteRead"):
        store.fetch(PIN)
    assert not cached_files(tmp_path)


def test_a_wrong_hash_leaves_nothing(serve, tmp_path):
    serve().data = b"other"
    with pytest.raises(InputError, match=f"the pin is {PIN.sha256}"):
        store.fetch(PIN)
    assert not cached_files(tmp_path)


def test_a_private_ca_is_needed_and_used(serve, monkeypatch, tmp_path):
    authority = trustme.CA()
    serve(authority)
    with pytest.raises(InputError, match="name your CA"):
        store.fetch(PIN)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "ca.pem"))
    _ask_pip.cache_clear()
    assert store.fetch(PIN).read_bytes() == DATA


def test_a_login_is_sent_and_never_shown(serve):
    server = serve(login="me:secret@")
    server.login = "Basic other"
    with pytest.raises(InputError, match="401") as error:
        store.fetch(PIN)
    assert "secret" not in str(error.value)
    server.login = "Basic " + base64.b64encode(b"me:secret").decode()
    assert store.fetch(PIN).read_bytes() == DATA


def test_pips_proxy_is_used(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("PIP_PROXY", server.url)
    assert store.fetch(PIN).read_bytes() == DATA
    # Only a proxy is sent whole URLs.
    assert all(path.startswith(server.url) for path, _ in server.requests)


@pytest.mark.parametrize(
    "setting",
    [
        "channel_alias: {}/m",
        "custom_channels:\n  conda-forge: {}/m",
        "channels: ['{}/m/conda-forge']",
        "mirrored_channels:\n  conda-forge: ['{0}/m/conda-forge']",
    ],
)
def test_conda_mirrors_are_followed(serve, tmp_path, setting):
    server = serve()
    (tmp_path / ".condarc").write_text(setting.format(server.url))
    assert store.fetch(PIN._replace(subdir="linux-64")).read_bytes() == DATA
    assert server.requests == [(f"/m/conda-forge/linux-64/{PIN.file}", None)]
