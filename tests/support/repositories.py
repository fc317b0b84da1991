"""A stand-in for the Hub that lists its repositories' files as well as serving them."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Asked(set):
    """The files that were asked for whole. `starts` has the length of others' starts."""

    def __init__(self):
        super().__init__()
        self.starts = {}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        listing = re.match(r"/api/models/([^/]+/[^/?]+)", self.path)
        name, file = (listing[1], None) if listing else self.path[1:].split("/resolve/")
        files = self.server.repositories.get(name)
        if files is None:
            return self._answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if listing:
            siblings = [{"rfilename": each, "size": len(data)} for each, data in files.items()]
            described = {"id": name, "sha": COMMIT, "siblings": siblings}
            return self._answer(200, json.dumps(described).encode(), {})
        file = file.partition("/")[2]
        if part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            body = files[file][: int(part[1]) + 1]
            self.server.asked.starts[file] = len(body)
            return self._answer(206, body, {})
        self.server.asked.add(file)
        tag = f'"{hashlib.sha256(files[file]).hexdigest()}"'
        return self._answer(200, files[file], {"X-Repo-Commit": COMMIT, "ETag": tag})

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(repositories, home):
    """Yields the environment of a process that is to use it, and the set of files asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.asked = repositories, Asked()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
        }
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment |= {"HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield environment, server.asked
        finally:
            server.shutdown()
