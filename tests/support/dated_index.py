"""A folder of packages as an index that gives upload times."""

import hashlib
import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

JSON = "application/vnd.pypi.simple.v1+json"


@contextmanager
def dated_index(project, dates, usual="2026-01-01", yanked=()):
    """`dates` maps the start of a file's name to its day. `yanked` lists such starts."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/simple/"):
                return super().do_GET()
            name = self.path.split("/")[2]
            files = [
                {
                    "filename": path.name,
                    "yanked": path.name.startswith(tuple(yanked)) and "it crashes",
                    "url": f"/{path.name}",
                    "hashes": {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()},
                    "upload-time": dates.get("-".join(path.name.split("-")[:2]), usual)
                    + "T12:00:00Z",
                }
                for path in project.index.glob(name.replace("-", "_") + "-*")
            ]
            as_json = JSON in self.headers["Accept"]
            page = {"meta": {"api-version": "1.1"}, "name": name, "files": files, "versions": []}
            links = "".join(
                f'<a href="{f["url"]}#sha256={f["hashes"]["sha256"]}"'
                + " data-yanked" * bool(f["yanked"])
                + ">x</a>"
                for f in files
            )
            self.send_response(200)
            self.send_header("Content-Type", JSON if as_json else "text/html")
            self.end_headers()
            return self.wfile.write((json.dumps(page) if as_json else links).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=project.index)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        del project.environment["PIP_NO_INDEX"], project.environment["PIP_FIND_LINKS"]
        project.environment["PIP_INDEX_URL"] = f"http://127.0.0.1:{server.server_port}/simple"
        try:
            yield
        finally:
            server.shutdown()
