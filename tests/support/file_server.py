"""Serves a folder, as files and as an index, to those who have its login."""

import base64
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

USER, PASSWORD = "model", "s3cret/word"


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers.get("Range")))
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        if self.server.is_private and self.headers.get("Authorization") != f"Basic {login}":
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="files"')
            return self.end_headers()
        if not self.path.startswith("/simple/"):
            return super().do_GET()
        wheels = Path(self.directory).glob(self.path.split("/")[2].replace("-", "_") + "-*")
        links = (f'<a href="/{quote(p.name)}#sha256={_sha256(p)}">{p.name}</a>' for p in wheels)
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        return self.wfile.write("".join(links).encode())

    def end_headers(self):
        if (path := Path(self.translate_path(self.path))).is_file():
            self.send_header("ETag", f'"{_sha256(path)}"')
        super().end_headers()

    def log_message(self, *_):
        pass


def _sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class FileServer(ThreadingHTTPServer):
    def __init__(self, folder, is_private=True):
        folder.mkdir(exist_ok=True)
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.folder, self.is_private, self.asked = folder, is_private, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.with_login = self.url.replace("//", f"//{USER}:{quote(PASSWORD, safe='')}@")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client that asks for one byte hangs up early."""

    def stop(self):
        self.shutdown()
        self.server_close()
