"""A Hub on 127.0.0.1 that huggingface_hub and llama.cpp can upload to and download from.

Run `python -m tests.support.mock_hub FOLDER` to serve one, and to print the variables that use it.
The kinds of request that a test can count or disturb are the names in `_ROUTES`.
"""

import base64
import contextlib
import hashlib
import io
import json
import os
import re
import shlex
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

USER = "me"
TOKEN = "hf_" + "Mock" * 9  # llama.cpp sends none that is shorter than a real one.
SIGNATURE = "X-Amz-Signature=5ec2e7"

_REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"
_API = rf"/api/models/{_REPO}"
_REVISION = r"(?P<revision>[^/]+)"
_OBJECT = rf"/storage/{_REPO}/(?P<oid>[0-9a-f]{{64}})"
# The kind, the method and path, and the method of _Exchange that answers.
_ROUTES = [
    ("whoami", "GET /api/whoami-v2", "whoami"),
    ("create", "POST /api/repos/create", "create"),
    ("validate", "POST /api/validate-yaml", "validate"),
    ("info", rf"GET {_API}(?:/revision/{_REVISION})?", "info"),
    ("auth-check", rf"GET {_API}/auth-check(?P<write>/write)?", "auth_check"),
    ("refs", rf"GET {_API}/refs", "refs"),
    ("tree", rf"GET {_API}/tree/{_REVISION}/?", "tree"),
    ("paths-info", rf"POST {_API}/paths-info/{_REVISION}", "paths_info"),
    ("settings", rf"PUT {_API}/settings", "settings"),
    ("preupload", rf"POST {_API}/preupload/main", "preupload"),
    ("batch", rf"POST /{_REPO}\.git/info/lfs/objects/batch", "batch"),
    ("batch", rf"GET {_API}/xet-write-token/main", "xet_token"),
    ("upload", rf"PUT {_OBJECT}(?:/(?P<part>\d+))?", "upload"),
    ("upload", r"POST /xet/.+/v1/xorbs/default/(?P<xorb>\w+)", "xorb"),
    ("complete", rf"POST {_OBJECT}", "complete"),
    ("complete", rf"POST /xet/{_REPO}(?:/v1)?/shards", "shard"),
    ("verify", rf"POST /{_REPO}\.git/info/lfs/objects/verify", "verify"),
    ("commit", rf"POST {_API}/commit/main", "commit"),
    ("resolve", rf"(?:GET|HEAD) /{_REPO}/resolve/{_REVISION}/(?P<name>.+)", "resolve"),
]
_KINDS = {kind for kind, _, _ in _ROUTES}
_LARGEST_PLAIN = 10_000_000


class Request(NamedTuple):
    kind: str
    method: str
    path: str
    range: str | None
    authorized: bool


class _Answer(NamedTuple):
    body: object = b""
    status: int = 200
    headers: dict | None = None


class _Refusal(Exception):
    def __init__(self, status, message, headers=None):
        headers = {"X-Error-Message": message} | (headers or {})
        self.answer = _Answer({"error": message}, status, headers)


class _Dropped(Exception):
    pass


class _Repository:
    """A folder with each file under its SHA-256, and the commits in state.json."""

    def __init__(self, folder):
        self.folder = folder
        self.state = {"private": False, "commits": {}}
        if self.exists():
            self.state = json.loads((folder / "state.json").read_text())

    def exists(self):
        return (self.folder / "state.json").exists()

    @property
    def head(self):
        return list(self.state["commits"])[-1]

    def files(self, revision=None):
        commit = self.head if revision in (None, "main") else revision
        if commit not in self.state["commits"]:
            raise _Refusal(404, "Invalid rev id", {"X-Error-Code": "RevisionNotFound"})
        return dict(self.state["commits"][commit])

    def store(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / digest).exists():
            (self.folder / digest).write_bytes(data)
        return digest

    def entry(self, digest, lfs):
        size = (self.folder / digest).stat().st_size
        if lfs:
            version = "https://git-lfs.github.com/spec/v1"
            blob = f"version {version}\noid sha256:{digest}\nsize {size}\n".encode()
        else:
            blob = (self.folder / digest).read_bytes()
        oid = hashlib.sha1(b"blob %d\0" % len(blob) + blob).hexdigest()
        return {"sha256": digest, "size": size, "oid": oid, "pointer": len(blob) if lfs else None}

    def commit(self, files):
        text = json.dumps([list(self.state["commits"]), files])
        self.state["commits"][hashlib.sha1(text.encode()).hexdigest()] = files
        self.save()

    def save(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "state.new").write_text(json.dumps(self.state))
        (self.folder / "state.new").replace(self.folder / "state.json")


class Hub:
    """`role`, `scopes` and `organizations` say what TOKEN may do, and a test may change them.

    A disturbance strikes the `nth` request of its kind from now on, and `times` requests in a row.
    With `after`, the request has had its effect by then, and only its answer is still to come.
    """

    def __init__(self, folder, endpoint):
        self.folder = Path(folder)
        self.endpoint = endpoint
        self.requests = []
        self.role = "write"
        self.scopes = {}  # Of a "fineGrained" token: an owner or a repository -> its permissions.
        self.organizations = {}  # A name -> the user's role there.
        self.part_bytes = 1 << 20  # A larger file comes in parts.
        self.stalled = threading.Event()
        self.released = threading.Event()
        self.lock = threading.RLock()
        self.pieces = {}
        self._hooks = []

    def variables(self, home, xet=False):
        """Uploads go through LFS unless `xet` is true."""
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "0" if xet else "1",
            "HF_XET_XORB_COMPRESSION_POLICY": "none",
        }

    def environment(self, home, xet=False):
        """Of a process that is to use this Hub and no other."""
        kept = {name: value for name, value in os.environ.items() if not _leads_elsewhere(name)}
        return kept | self.variables(home, xet)

    def use(self, monkeypatch, home):
        """Points this process at it, though huggingface_hub has read its variables already."""
        from huggingface_hub import close_session, constants, hf_api

        for name in filter(_leads_elsewhere, list(os.environ)):
            monkeypatch.delenv(name)
        for name, value in self.variables(home).items():
            monkeypatch.setenv(name, value)
        settings = {
            "ENDPOINT": self.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.endpoint
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home, "hub")),
            "HF_TOKEN_PATH": str(Path(home, "token")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.endpoint)
        close_session()

    def repository(self, name):
        return _Repository(self.folder / name)

    def preload(self, name, folder, private=False):
        """Commits links to a folder's files, in place of all that the repository had."""
        repository = self.repository(name)
        repository.folder.mkdir(parents=True, exist_ok=True)
        files = {}
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                file.seek(0)
                lfs = _is_lfs(path.name, path.stat().st_size, file.read(512))
            if not (repository.folder / digest).exists():
                (repository.folder / digest).symlink_to(path.resolve())
            files[path.relative_to(folder).as_posix()] = repository.entry(digest, lfs)
        repository.state["private"] = private
        repository.commit(files)

    def files(self, name):
        """Where each of a repository's files lies. Empty if there is no such repository."""
        repository = self.repository(name)
        files = repository.files() if repository.exists() else {}
        return {file: repository.folder / entry["sha256"] for file, entry in files.items()}

    def is_private(self, name):
        return self.repository(name).state["private"]

    def count(self, kind):
        assert kind in _KINDS
        return sum(request.kind == kind for request in self.requests)

    def on(self, kind, hook, nth=1, times=1, after=False):
        """Calls `hook()` on the server's thread."""
        self._disturb(kind, lambda exchange: hook(), nth, times, after)

    def fail(self, kind, status=500, message="It went wrong", headers=None, **when):
        def refuse():
            raise _Refusal(status, message, headers)

        self.on(kind, refuse, **when)

    def drop(self, kind, **when):
        """Closes the connection without an answer."""

        def hang_up():
            raise _Dropped

        self.on(kind, hang_up, **when)

    def stall(self, kind, **when):
        """Sets `stalled`, and holds the connection until `released` is set. Then drops it."""

        def wait():
            self.stalled.set()
            self.released.wait()
            raise _Dropped

        self.on(kind, wait, **when)

    def corrupt(self, kind, nth=1, times=1):
        """Changes a byte of what an upload brings, a commit adds or a resolve sends."""
        assert kind in ("upload", "commit", "resolve")
        self._disturb(kind, lambda exchange: setattr(exchange, "corrupt", True), nth, times, False)

    def _disturb(self, kind, hook, nth, times, after):
        first = self.count(kind) + nth
        self._hooks.append((kind, range(first, first + times), after, hook))

    def hooks(self, kind, number, after):
        return [
            hook
            for wanted, numbers, when, hook in self._hooks
            if wanted == kind and number in numbers and when == after
        ]

    def may_write(self, name):
        owner = name.partition("/")[0]
        if owner != USER and self.organizations.get(owner, "read") == "read":
            return False
        if self.role == "fineGrained":
            return any("repo.write" in self.scopes.get(scope, ()) for scope in (owner, name))
        return self.role == "write"


class _Exchange(BaseHTTPRequestHandler):
    def do_GET(self):
        self.hub = self.server.hub
        self.corrupt = False
        self.authorized = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        with contextlib.suppress(_Dropped, ConnectionError):
            self.body = self._read_body()
            try:
                answer = self._answer()
            except _Refusal as refusal:
                answer = refusal.answer
            self._send(answer)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            size = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(size)
            if len(body) < size:
                raise _Dropped
            return body
        body = bytearray()
        while size := int(self.rfile.readline().strip() or "0", 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return bytes(body)

    def _answer(self):
        path = unquote(urlsplit(self.path).path)
        kind, method, fields = _route(f"{self.command} {path}")
        request = Request(kind, self.command, path, self.headers.get("Range"), self.authorized)
        with self.hub.lock:
            self.hub.requests.append(request)
            number = sum(each.kind == kind for each in self.hub.requests)
        for hook in self.hub.hooks(kind, number, after=False):
            hook(self)
        with self.hub.lock:
            answer = getattr(self, method)(**fields)
        for hook in self.hub.hooks(kind, number, after=True):
            hook(self)
        return answer

    def _send(self, answer):
        body = answer.body
        headers = {}
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers["Content-Type"] = "application/json"
        headers["Content-Length"] = len(body)
        self.send_response(answer.status)
        for name, value in (headers | (answer.headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _spoiled(self, data):
        return data[:-1] + bytes([data[-1] ^ 1]) if self.corrupt and data else data

    def _require_token(self):
        if not self.authorized:
            raise _Refusal(401, "Invalid credentials in Authorization header")

    def _require_signature(self):
        if SIGNATURE not in self.path:
            raise _Refusal(403, "The signature is missing")

    def _readable(self, name):
        repository = self.hub.repository(name)
        if not repository.exists() or (repository.state["private"] and not self.authorized):
            status = 404 if self.authorized else 401
            raise _Refusal(status, "Repository not found", {"X-Error-Code": "RepoNotFound"})
        return repository

    def _writable(self, name):
        repository = self._readable(name)
        self._require_token()
        if not self.hub.may_write(name):
            raise _Refusal(403, "You do not have the rights to write to this repository")
        return repository

    def unknown(self):
        raise _Refusal(404, "There is no such page")

    def whoami(self):
        self._require_token()
        token = {"role": self.hub.role}
        if self.hub.role == "fineGrained":
            scopes = self.hub.scopes.items()
            scoped = [{"entity": {"name": name}, "permissions": given} for name, given in scopes]
            token["fineGrained"] = {"scoped": scoped, "global": []}
        orgs = [{"name": name, "roleInOrg": role} for name, role in self.hub.organizations.items()]
        auth = {"type": "access_token", "accessToken": token}
        return _Answer({"type": "user", "name": USER, "orgs": orgs, "auth": auth})

    def create(self):
        self._require_token()
        asked = json.loads(self.body)
        name = f"{asked.get('organization') or USER}/{asked['name']}"
        if not self.hub.may_write(name):
            raise _Refusal(403, "You do not have the rights to create a model there")
        repository = self.hub.repository(name)
        url = f"{self.hub.endpoint}/{name}"
        if repository.exists():
            return _Answer({"error": "You already created this model repo", "url": url}, 409)
        repository.state["private"] = _asks_for_private(asked)
        repository.commit({})
        return _Answer({"url": url})

    def validate(self):
        return _Answer({"errors": [], "warnings": []})

    def info(self, repo, revision):
        repository = self._readable(repo)
        siblings = []
        for name, entry in repository.files(revision).items():
            sibling = {"rfilename": name}
            if "blobs=true" in self.path.lower():
                sibling |= {"size": entry["size"], "blobId": entry["oid"]} | _lfs(entry, "sha256")
            siblings.append(sibling)
        commit = repository.head if revision in (None, "main") else revision
        private = repository.state["private"]
        return _Answer({"id": repo, "sha": commit, "private": private, "siblings": siblings})

    def auth_check(self, repo, write):
        if write:
            self._writable(repo)
        self._readable(repo)
        return _Answer()

    def refs(self, repo):
        head = self._readable(repo).head
        main = {"name": "main", "ref": "refs/heads/main", "targetCommit": head}
        return _Answer({"branches": [main], "tags": [], "converts": []})

    def tree(self, repo, revision):
        return _Answer(
            [
                {"type": "file", "path": name, "size": entry["size"], "oid": entry["oid"]}
                | _lfs(entry, "oid")
                for name, entry in sorted(self._readable(repo).files(revision).items())
            ]
        )

    def paths_info(self, repo, revision):
        paths = parse_qs(self.body.decode())["paths"]
        return _Answer([file for file in self.tree(repo, revision).body if file["path"] in paths])

    def settings(self, repo):
        repository = self._writable(repo)
        repository.state["private"] = _asks_for_private(json.loads(self.body))
        repository.save()
        return _Answer({})

    def preupload(self, repo):
        present = self._writable(repo).files()
        files = []
        for file in json.loads(self.body)["files"]:
            lfs = _is_lfs(file["path"], file["size"], base64.b64decode(file["sample"]))
            mode = "lfs" if lfs else "regular"
            files.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False})
            if entry := present.get(file["path"]):
                files[-1]["oid"] = entry["sha256"] if entry["pointer"] else entry["oid"]
        return _Answer({"files": files})

    def batch(self, repo):
        repository = self._writable(repo)
        asked = json.loads(self.body)
        objects = asked["objects"]
        if "xet" in asked["transfers"]:
            return _Answer({"transfer": "xet", "objects": objects})
        transfer = "basic"
        for wanted in objects:
            if (repository.folder / wanted["oid"]).exists():
                continue
            place = f"{self.hub.endpoint}/storage/{repo}/{wanted['oid']}"
            upload = {"href": f"{place}?{SIGNATURE}"}
            if wanted["size"] > self.hub.part_bytes:
                transfer = "multipart"
                parts = range(1, -(-wanted["size"] // self.hub.part_bytes) + 1)
                upload["header"] = {str(part): f"{place}/{part}?{SIGNATURE}" for part in parts}
                upload["header"]["chunk_size"] = str(self.hub.part_bytes)
            verify = {"href": f"{self.hub.endpoint}/{repo}.git/info/lfs/objects/verify"}
            wanted["actions"] = {"upload": upload, "verify": verify}
        return _Answer({"transfer": transfer, "objects": objects})

    def upload(self, repo, oid, part):
        self._require_signature()
        data = self._spoiled(self.body)
        if not part:
            self.hub.repository(repo).store(data)
            return _Answer()
        self.hub.pieces[f"{oid}-{part}"] = data
        return _Answer(headers={"ETag": f"{oid}-{part}"})

    def complete(self, repo, oid):
        self._require_signature()
        tags = [part["etag"] for part in json.loads(self.body)["parts"]]
        if not self.hub.pieces.keys() >= set(tags):
            raise _Refusal(404, "There is no such upload")
        self.hub.repository(repo).store(b"".join(map(self.hub.pieces.pop, tags)))
        return _Answer({})

    def verify(self, repo):
        if not (self._writable(repo).folder / json.loads(self.body)["oid"]).exists():
            raise _Refusal(422, "The object does not have that hash")
        return _Answer({})

    def xet_token(self, repo):
        self._writable(repo)
        url = f"{self.hub.endpoint}/xet/{repo}"
        expiry = int(time.time()) + 3600
        headers = {
            "X-Xet-Cas-Url": url,
            "X-Xet-Access-Token": "x",
            "X-Xet-Token-Expiration": expiry,
        }
        return _Answer({"casUrl": url, "accessToken": "x", "exp": expiry}, headers=headers)

    def xorb(self, xorb):
        """Chunks, each after a version, its stored size, its compression and its full size."""
        stream = io.BytesIO(self.body)
        chunks = []
        while (header := stream.read(8)) and not header.startswith(b"XETBLOB"):
            if header[4]:
                raise _Refusal(400, "Set HF_XET_XORB_COMPRESSION_POLICY=none")
            chunks.append(self._spoiled(stream.read(int.from_bytes(header[1:4], "little"))))
        self.hub.pieces[xorb] = chunks
        return _Answer({"was_inserted": True})

    def shard(self, repo):
        """Records of 48 bytes: a header, and for each file the runs of chunks that make it up."""
        stream = io.BytesIO(self.body[48:])
        while not (header := stream.read(48)).startswith(b"\xff" * 32):
            flags, runs = struct.unpack_from("<II", header, 32)
            chunks = []
            for _ in range(runs):
                *words, _, _, start, end = struct.unpack("<4Q4I", stream.read(48))
                chunks += self.hub.pieces["".join(f"{word:016x}" for word in words)][start:end]
            self.hub.repository(repo).store(b"".join(chunks))
            if flags & 1 << 31:  # A proof for each run.
                stream.read(48 * runs)
            if flags & 1 << 30:  # The SHA-256 that the client worked out.
                stream.read(48)
        return _Answer({"result": 1})

    def commit(self, repo):
        repository = self._writable(repo)
        files = repository.files()
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "file":
                digest = repository.store(self._spoiled(base64.b64decode(value["content"])))
                files[value["path"]] = repository.entry(digest, lfs=False)
            elif key == "lfsFile":
                digest = value["oid"]
                if not (repository.folder / digest).exists():
                    raise _Refusal(400, "An LFS pointer points to a file that does not exist")
                if self.corrupt:
                    data = (repository.folder / digest).read_bytes()
                    digest = repository.store(self._spoiled(data))
                files[value["path"]] = repository.entry(digest, lfs=True)
            elif key == "deletedFile":
                if value["path"] not in files:
                    raise _no_such_file()
                del files[value["path"]]
        repository.commit(files)
        url = f"{self.hub.endpoint}/{repo}/commit/{repository.head}"
        return _Answer({"success": True, "commitUrl": url, "commitOid": repository.head})

    def resolve(self, repo, revision, name):
        repository = self._readable(repo)
        entry = repository.files(revision).get(name)
        commit = repository.head if revision == "main" else revision
        if not entry:
            raise _no_such_file({"X-Repo-Commit": commit})
        tag = entry["sha256"] if entry["pointer"] else entry["oid"]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{tag}"', "Accept-Ranges": "bytes"}
        start, end, status = 0, entry["size"], 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start = int(wanted[1])
            end = min(end, int(wanted[2] or end) + 1)
            if start >= end:
                raise _Refusal(416, "The range is outside the file")
            status = 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{entry['size']}"
        if self.command == "HEAD":
            return _Answer(b"", status, headers | {"Content-Length": end - start})
        with (repository.folder / entry["sha256"]).open("rb") as file:
            file.seek(start)
            return _Answer(self._spoiled(file.read(end - start)), status, headers)


def _route(line):
    for kind, pattern, method in _ROUTES:
        if found := re.fullmatch(pattern, line):
            return kind, method, found.groupdict()
    return "unknown", "unknown", {}


def _no_such_file(headers=None):
    return _Refusal(404, "Entry not found", {"X-Error-Code": "EntryNotFound"} | (headers or {}))


def _asks_for_private(asked):
    return asked.get("private") is True or asked.get("visibility") == "private"


def _is_lfs(name, size, start):
    return name.endswith((".gguf", ".safetensors")) or size > _LARGEST_PLAIN or b"\0" in start


def _lfs(entry, hash_key):
    if not entry["pointer"]:
        return {}
    sizes = {"size": entry["size"], "pointerSize": entry["pointer"]}
    return {"lfs": {hash_key: entry["sha256"]} | sizes}


def _leads_elsewhere(variable):
    prefixes = ("HF_", "HUGGING", "MODEL_ENDPOINT", "LLAMA_CACHE")
    return variable.startswith(prefixes) or variable.lower().endswith("_proxy")


@contextlib.contextmanager
def serving(folder):
    """Yields a `Hub` that keeps its repositories in the folder, and finds them there again."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Exchange) as server:
        server.hub = Hub(folder, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.hub
        finally:
            server.hub.released.set()
            server.shutdown()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m tests.support.mock_hub FOLDER")
    with serving(Path(sys.argv[1]).absolute()) as hub, contextlib.suppress(KeyboardInterrupt):
        for name, value in hub.variables(hub.folder / ".home").items():
            print(f"export {name}={shlex.quote(value)}", flush=True)
        hub.released.wait()
