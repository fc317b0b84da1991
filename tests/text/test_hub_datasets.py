"""Datasets on a local stand-in for the Hub. Its client reads HF_ENDPOINT on import."""

import io
import json
import os
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import imatrix
from imatrix.errors import TextError
from imatrix.text.chunks import Corpus
from imatrix.text.readers.streams import zstd

COMMIT = "a" * 40
# What the Hub says of each dataset that the user may read.
ACCESS = {
    "repo": {"private": False, "gated": False},
    "secret": {"private": True, "gated": False},
    "approved": {"private": False, "gated": "manual"},
    "unknown": {},
}
# Prints the start of what each name gives, with a token for each byte.
SCRIPT = """
import json, sys, numpy
from imatrix.text.chunks import Corpus
from imatrix.text.tokenizer import Tokenizer
from imatrix.errors import TextError
tokenizer = Tokenizer(lambda text, _: numpy.array(list(text.encode()), "int32"), 256)
for name in sys.argv[1:]:
    try:
        chunks = zip(range(2), Corpus(["hf://datasets/" + name]).chunks(tokenizer, 5))
        print(json.dumps([bytes(chunk.tolist()).decode() for _, chunk in chunks]))
    except TextError as error:
        print(json.dumps(str(error)))
"""


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO(), row_group_size=500)
    return file.getvalue()


@pytest.fixture(scope="module")
def files():
    rng = random.Random(0)
    texts = ["large" + rng.randbytes(500).hex() for _ in range(500)] * 40
    return {
        "README.md": b"About this dataset",
        ".gitattributes": b"*.parquet filter=lfs",
        "data/test-00000-of-00001.parquet": parquet(["tests"]),
        "data/train-00000-of-00002.parquet": parquet(["first"]),
        "data/train-00001-of-00002.parquet": parquet(["other"]),
        "more/a b.jsonl.zst": zstd.compress(b'{"text": "packs"}'),
        "large/a.parquet": parquet(texts),
        "large/a.txt": " ".join(texts).encode(),
    }


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path = unquote(url.path)
        found = re.fullmatch(r"(?:/api)?/datasets/owner/(\w+)(?:/(\w+)/(\w+)/?(.*))?", path)
        repo, verb, revision, name = found.groups()
        if repo not in ACCESS:
            return self.send(401, code="GatedRepo" if repo == "gated" else "RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self.send(404, code="RevisionNotFound")
        if verb == "resolve":
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.server.sent += end + 1 - start
            return self.send(206, files[name][start : end + 1])
        if verb != "tree":
            info = {"id": f"owner/{repo}", "sha": COMMIT} | ACCESS[repo]
            return self.send(200, json.dumps(info).encode())
        deep, entries = parse_qs(url.query)["recursive"][0].lower() == "true", {}
        for file, data in files.items():
            if file.startswith(prefix := name and f"{name}/"):
                top, below, _ = file.removeprefix(prefix).partition("/")
                kind = "directory" if below and not deep else "file"
                path = file if kind == "file" else prefix + top
                entries[path] = {"type": kind, "path": path, "size": len(data), "oid": "0"}
        return self.send(200, json.dumps(list(entries.values())).encode())

    def send(self, status, body=b"", code=""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def run_with_hub(files, tmp_path, script, *arguments):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.files, server.sent = files, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return done, server


def test_a_dataset_is_read_only_as_far_as_needed(files, tmp_path):
    large = ["large", random.Random(0).randbytes(500).hex()[:5]]
    expected = {
        "owner/repo": ["first", "\n\noth"],
        "owner/repo@main/data": ["first", "\n\noth"],
        "owner/repo/data/test*": ["tests"],
        "owner/repo/more/a b.jsonl.zst": ["packs"],
        "owner/repo/large/a.parquet": large,
        "owner/repo/large/a.txt": large,
    }
    causes = {
        "owner/typo": "no repository owner/typo",
        "owner/gated": "accept its terms",
        "owner/repo@v9": "no revision v9",
        "owner/repo/data/x.parquet": "no such file",
    }
    done, server = run_with_hub(files, tmp_path, SCRIPT, *expected, *causes)
    results = dict(
        zip([*expected, *causes], map(json.loads, done.stdout.splitlines()), strict=True)
    )
    assert {name: results[name] for name in expected} == expected
    assert all(cause in results[name] for name, cause in causes.items()), results
    assert server.sent < 7 << 20 < sum(map(len, files.values())) / 5


def test_only_a_public_dataset_is_named_in_an_imatrix(dense_model, tmp_path):
    script = """
import sys, imatrix
model, output, *names = sys.argv[1:]
imatrix.collect(model, *names, output=output, ctx_size=64, chunks=len(names))
"""
    files = {"open.txt": b"Anybody's words. " * 20, "hidden.txt": b"Our own words. " * 20}
    public = "hf://datasets/owner/repo/open.txt"
    others = [f"hf://datasets/owner/{repo}/hidden.txt" for repo in ACCESS if repo != "repo"]
    output = tmp_path / "imatrix.gguf"
    run_with_hub(files, tmp_path, script, dense_model, output, public, *others)
    names = [source["name"] for source in imatrix.load(output).metadata["sources"]]
    assert names == [public, *["a private dataset"] * 3]
    stored = output.read_bytes().replace(public.encode(), b"")
    assert not re.search(rb"owner|secret|approved|unknown|hidden\.txt|aaaaaaaa", stored)
    assert os.fsencode(tmp_path.name) not in stored


@pytest.mark.parametrize("name", ["hf://owner/repo/a.txt", "hf://datasets/owner", "hf://"])
def test_an_address_of_another_form_is_told_the_right_one(name):
    with pytest.raises(TextError, match="hf://datasets/OWNER/REPO"):
        Corpus([name])
