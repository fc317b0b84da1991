"""huggingface-hub reads its settings on import, so each download runs in its own process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from imatrix.cli import COMMANDS
from imatrix.errors import FormatError, ModelError
from imatrix.formats.hub import resolve

COMMITS = {"main": "a" * 40, "old": "b" * 40}
PARTS = [f"q8/big-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
FILES = {
    "a" * 40: {"m.gguf": b"new", "half-00001-of-00002.gguf": b"1"} | {p: p.encode() for p in PARTS},
    "b" * 40: {"m.gguf": b"old", "imatrix.dat": b"legacy", "data/imatrix": b"bare"},
}
SCRIPT = """
import sys, time
from imatrix.errors import ModelError
from imatrix.formats.hub import resolve
time.sleep = lambda seconds: print("Waited", seconds)
for name in sys.argv[1:]:
    try:
        print(resolve(name))
    except ModelError as error:
        print(error)
"""


class StandIn(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.path.startswith("/api/models/owner/repo"):
            return self.listing()
        repo, _, rest = self.path.partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = COMMITS.get(revision, revision)
        if self.server.failures and self.command == self.server.failing:
            return self.refuse(self.server.failures.pop(), "")
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.refuse(403, "")
        if repo != "/owner/repo":
            return self.refuse(401, "GatedRepo" if repo == "/owner/gated" else "RepoNotFound")
        if commit not in FILES:
            return self.refuse(404, "RevisionNotFound")
        if file not in FILES[commit]:
            return self.refuse(404, "EntryNotFound")
        body = FILES[commit][file]
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        if body := self.do_HEAD():
            self.server.downloads += 1
            self.wfile.write(body)

    def listing(self):
        if self.server.failures and self.server.failing == "listing":
            return self.refuse(self.server.failures.pop(), "")
        siblings = [{"rfilename": f, "size": len(data)} for f, data in FILES["a" * 40].items()]
        body = json.dumps({"id": "owner/repo", "sha": "a" * 40, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def refuse(self, status, code):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        if status == 429:
            self.send_header("RateLimit", '"resolvers";r=0;t=55')
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.downloads, server.failures, server.failing, server.token = 0, [], "HEAD", None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def fetch(*names, script=SCRIPT, **settings):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_VERBOSITY": "error",
        }
        done = subprocess.run(
            [sys.executable, "-c", script, *names],
            env=environment | settings,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return fetch


def test_a_file_is_downloaded_once_and_then_works_offline(fetch, hub):
    first, again, from_path = fetch(*["hf://owner/repo/m.gguf"] * 2, "hf:/owner/repo/m.gguf")
    assert Path(first).read_bytes() == b"new"
    assert (again, from_path, hub.downloads) == (first, first, 1)
    cached, absent = fetch("hf://owner/repo/m.gguf", "hf://owner/repo/x.gguf", HF_HUB_OFFLINE="1")
    assert cached == first
    assert "not in the cache" in absent


def test_a_revision_follows_the_repository_or_the_file(fetch):
    paths = fetch("hf://owner/repo@old/m.gguf", "hf://owner/repo/m.gguf@old")
    assert [Path(path).read_bytes() for path in paths] == [b"old", b"old"]


def test_all_parts_of_a_split_model_arrive_side_by_side(fetch):
    first, from_second = fetch(*(f"hf://owner/repo/{part}" for part in PARTS[:2]))
    assert from_second == first
    assert Path(first).read_bytes() == PARTS[0].encode()
    assert [p.read_bytes().decode() for p in sorted(Path(first).parent.iterdir())] == PARTS


def test_each_failure_names_its_cause(fetch):
    causes = {
        "owner/typo/m.gguf": "no repository owner/typo",
        "owner/gated/m.gguf": "accept its terms",
        "owner/repo@v9/m.gguf": "no revision v9",
        "owner/repo/x.gguf": "no such file",
        "owner/repo/half-00001-of-00002.gguf": "half-00002-of-00002.gguf: owner/repo has no such",
        "owner/a b/m.gguf": "not a valid name",
    }
    messages = fetch(*(f"hf://{name}" for name in causes))
    for cause, message in zip(causes.values(), messages, strict=True):
        assert cause in message


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("status", "words", "retried"),
    [
        (403, "403 (Forbidden); set HF_TOKEN", False),
        (429, "429 (Too Many Requests); wait", True),
        (503, "503 (Service Unavailable); the fault is the server's", True),
    ],
)
def test_the_hubs_refusal_is_named(fetch, hub, method, status, words, retried):
    hub.failures, hub.failing = [status] * 100, method
    *waits, message = fetch("hf://owner/repo/m.gguf")
    assert f"the Hub answers {words}" in message
    assert bool(waits) == retried


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(("status", "least"), [(429, 55), (500, 1)])
def test_a_passing_failure_is_waited_out(fetch, hub, method, status, least):
    hub.failures, hub.failing = [status] * 3, method
    *waits, path = fetch("hf://owner/repo/m.gguf")
    assert Path(path).read_bytes() == b"new"
    assert min(float(wait.split()[1]) for wait in waits) >= least


def test_a_token_opens_what_was_forbidden(fetch, hub):
    hub.token = "made-up"
    assert "set HF_TOKEN" in fetch("hf://owner/repo/m.gguf")[0]
    assert Path(*fetch("hf://owner/repo/m.gguf", HF_TOKEN="made-up")).read_bytes() == b"new"


def test_an_imatrix_may_have_any_name(fetch):
    paths = fetch("hf://owner/repo@old/imatrix.dat", "hf://owner/repo/data/imatrix@old")
    assert [Path(path).read_bytes() for path in paths] == [b"legacy", b"bare"]


def test_the_caller_chooses_the_kind_of_error():
    with pytest.raises(FormatError, match="names no file"):
        resolve("hf://owner/repo/folder/", error=FormatError)
    with pytest.raises(FormatError, match="names no file"):
        resolve("hf://owner/repo", error=FormatError)


@pytest.fixture
def ladder(monkeypatch):
    files = {f"M-{kind}.gguf": kind.encode() for kind in ("Q4_K_M", "Q8_0", "f16")}
    monkeypatch.setitem(FILES, "a" * 40, files)


def test_the_library_takes_a_repository(fetch, ladder):
    paths = fetch("hf://owner/repo", "hf://owner/repo:q8_0", "hf://owner/repo:latest")
    assert [Path(path).read_text() for path in paths] == ["f16", "Q8_0", "Q4_K_M"]


def test_offline_a_quantized_file_does_not_pass_for_the_most_precise(fetch, ladder):
    (path,) = fetch("hf://owner/repo:Q4_K_M")
    names = "hf://owner/repo:Q4_K_M", "hf://owner/repo", "hf://owner/repo:Q8_0"
    cached, *messages = fetch(*names, HF_HUB_OFFLINE="1")
    assert cached == path
    assert ["is in the cache, and the Hub cannot be" in each for each in messages] == [True, True]


@pytest.mark.parametrize("status", [429, 503])
def test_a_refused_listing_is_not_replaced_by_the_caches(fetch, hub, ladder, status):
    fetch("hf://owner/repo/M-Q4_K_M.gguf")
    hub.failures, hub.failing = [status] * 100, "listing"
    assert f"the Hub answers {status}" in fetch("hf://owner/repo")[-1]


def test_a_passing_failure_of_the_listing_is_waited_out(fetch, hub, ladder):
    hub.failures, hub.failing = [503] * 2, "listing"
    assert Path(fetch("hf://owner/repo")[-1]).read_text() == "f16"


@pytest.mark.parametrize("name", ["hf://", "hf://owner", "hf://a/m.gguf"])
def test_an_address_without_a_file_shows_the_form(name):
    with pytest.raises(ModelError, match=r"hf://OWNER/REPO/FILE\.gguf"):
        resolve(name)


def test_a_local_path_stays_as_it_is():
    assert resolve("models/hf.gguf") == Path("models/hf.gguf")


def test_every_command_takes_models_and_imatrices_from_the_hub(
    fetch, thin_model, peer_imatrix, text_file, tmp_path, monkeypatch
):
    files = {"m.gguf": thin_model.read_bytes(), "i.gguf": peer_imatrix(thin_model).read_bytes()}
    monkeypatch.setitem(FILES, "a" * 40, files)
    script = """if True:
        import os, sys, imatrix
        from typer.testing import CliRunner
        from imatrix.cli import app
        os.chdir(sys.argv[1])
        M, I, text = "hf://owner/repo/m.gguf", "hf://owner/repo/i.gguf", sys.argv[2]
        imatrix.convert(I, "library.dat", model=M)
        small = f"-f {text} -c 64 --chunks 1 -t 1"
        for line in (
            f"convert {I} -o a.dat -m {M}",
            f"merge {I} a.dat -o b.gguf",
            f"inspect {I}",
            f"compare {I} {I}",
            f"check {I} -m {M} --fix -o c.gguf",
            f"collect -m {M} --in-file {I} {small}",
            f"corpus -m {M} -f {text} --chunks 1 -o d.txt",
            f"quantize {M} --type Q8_0 --imatrix {I} -o q.gguf",
            f"evaluate {M} {M} {small}",
            f"plan {M} --size 9bpw --imatrix {I} -o r.txt --no-check {small}",
        ):
            done = CliRunner().invoke(app, line.split())
            print(done.exit_code or "done", done.exception or line.split()[0])
    """
    lines = fetch(str(tmp_path), str(text_file), script=script)
    others = "doctor", "release"  # A release also lists the repository; see tests/releasing.
    assert sorted(lines) == sorted(f"done {name}" for name in COMMANDS if name not in others)
