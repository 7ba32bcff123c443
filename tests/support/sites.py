import http.server
import os
import select
import socket
import ssl
import threading
from contextlib import ExitStack


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        answers = self.server.routes.get(self.path, (404, {}, b""))
        status, headers, body = answers.pop(0) if isinstance(answers, list) else answers
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers))
        with socket.create_connection(self.server.tunnel) as inner:
            self.send_response(200)
            self.end_headers()
            other = {inner: self.connection, self.connection: inner}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def log_message(self, *_):
        pass


def sites(monkeypatch, tmp_path):
    """Starts servers on loopback. A route is one answer, or a list of them to give in turn."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "NETRC")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ENGINEKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)

    def start(routes=None, authority=None):
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.routes, server.seen = routes or {}, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http{'s' if authority else ''}://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start
