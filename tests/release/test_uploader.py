"""Uploads, by the real huggingface_hub, to a Hub on this machine."""

import hashlib
import logging
import random
import signal
import subprocess
import sys
import time
import traceback
from types import SimpleNamespace

import huggingface_hub
import pytest

from imatrix.errors import OutputError
from imatrix.workflows.release import uploader
from imatrix.workflows.release.uploader import Destination
from tests.support import llama_tools, mock_hub

REPO = "me/Model-GGUF"
UPLOAD = f"""
import hashlib, pathlib, sys
from imatrix.workflows.release.uploader import Destination
paths = list(map(pathlib.Path, sys.argv[1:]))
files = {{p.name: (p, hashlib.sha256(p.read_bytes()).hexdigest()) for p in paths}}
Destination({REPO!r}).put(files)
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub.serving(tmp_path / "hub") as hub:
        hub.use(monkeypatch, tmp_path / "home")
        hub.part_bytes = 4000
        yield hub


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Our own, in seconds. Neither they nor huggingface_hub's take any time."""
    pauses = []
    monkeypatch.setattr(uploader, "sleep", pauses.append)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    return pauses


@pytest.fixture
def make(tmp_path):
    def make(*names, size=1000):
        files = {}
        for name in names:
            data = random.Random(name).randbytes(size)
            if not name.endswith(".gguf"):
                data = data.hex().encode()
            path = tmp_path / name
            path.write_bytes(data)
            files[name] = (path, hashlib.sha256(data).hexdigest())
        return files

    return make


def assert_has(hub, files):
    there = {
        name: hashlib.sha256(p.read_bytes()).hexdigest() for name, p in hub.files(REPO).items()
    }
    assert there == {name: digest for name, (_, digest) in files.items()}


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_new_repository_is_private_until_told_otherwise(hub, make, capfd):
    files = make("a.gguf", "README.md") | make("in-parts.gguf", size=10_000)
    destination = Destination(REPO)
    assert destination.address == f"{hub.endpoint}/{REPO}"
    assert not hub.requests
    destination.put(files)
    assert_has(hub, files)
    assert (hub.count("commit"), hub.count("upload"), hub.count("complete")) == (1, 4, 1)
    assert hub.is_private(REPO)
    destination.make_public()
    assert not hub.is_private(REPO)
    destination.put(make("b.gguf"))
    assert not hub.is_private(REPO)
    assert capfd.readouterr() == ("", "")
    assert not huggingface_hub.utils.are_progress_bars_disabled()


def test_digests_cost_one_listing_and_follow_each_upload(hub, make):
    files = make("a.gguf", "notes.txt")
    Destination(REPO).put(files)
    hub.requests.clear()
    destination = Destination(REPO)
    for _ in range(2):
        assert [destination.digest(name) for name in files] == [sha for _, sha in files.values()]
        assert destination.digest("b.gguf") is None
    assert [request.kind for request in hub.requests] == ["info", "resolve"]
    changed = make("b.gguf", "notes.txt", size=5)
    destination.put(changed, ["a.gguf", "never-there.gguf"])
    assert_has(hub, changed)
    assert hub.count("commit") == 1
    assert destination.digest("a.gguf") is None
    assert destination.digest("notes.txt") == changed["notes.txt"][1]


def test_a_deleted_file_is_skipped_only_while_the_hub_has_it(hub, make):
    files = make("a.gguf")
    destination = Destination(REPO)
    destination.put(files)
    files["a.gguf"][0].unlink()
    destination.put(files)
    assert hub.count("commit") == 1
    hub.repository(REPO).commit({})
    with pytest.raises(OutputError, match=r"a\.gguf is neither here nor in"):
        destination.put(files)


@pytest.mark.parametrize(
    ("kind", "name"), [("commit", "a.gguf"), ("commit", "a.txt"), ("upload", "a.gguf")]
)
def test_a_damaged_file_is_never_confirmed(hub, make, kind, name):
    files = make(name)
    hub.corrupt(kind)
    destination = Destination(REPO)
    with pytest.raises(OutputError, match=f"{name}.*hash"):
        destination.put(files)
    assert destination.digest(name) != files[name][1]
    destination.put(files)
    assert_has(hub, files)


def test_a_file_that_changed_since_it_was_hashed_is_not_confirmed(hub, make):
    files = make("a.gguf")
    files["a.gguf"][0].write_bytes(bytes(1000))
    with pytest.raises(OutputError, match=r"does not have a\.gguf"):
        Destination(REPO).put(files)


@pytest.mark.parametrize(
    "kind",
    ["info", "create", "preupload", "batch", "upload", "complete", "verify", "validate", "commit"],
)
def test_any_request_may_fail_for_a_while(hub, make, kind):
    files = make("a.gguf", "README.md", size=5000)
    hub.fail(kind, 503)
    hub.drop(kind, nth=2)
    hub.drop(kind, nth=3, after=True)
    Destination(REPO).put(files)
    assert_has(hub, files)
    assert hub.is_private(REPO)


def test_a_commit_that_timed_out_but_went_through_is_not_repeated(hub, make, caplog):
    Destination(REPO).put(make("old.gguf"))
    hub.requests.clear()
    hub.fail("commit", 504, after=True)
    files = make("a.gguf", "a.txt")
    Destination(REPO).put(files, ["old.gguf"])
    assert_has(hub, files)
    assert (hub.count("commit"), hub.count("upload")) == (1, 1)
    assert [record.name for record in caplog.records] == [uploader.__name__]


def test_a_silent_connection_is_given_up(hub, make, monkeypatch):
    monkeypatch.setattr(uploader, "_SILENCE", 0.5)
    hub.stall("commit")
    files = make("a.gguf")
    Destination(REPO).put(files)
    assert_has(hub, files)


@pytest.mark.parametrize(
    ("headers", "message", "seconds"),
    [
        ({"RateLimit": '"api";r=0;t=55'}, "Slow down", 56),
        ({"Retry-After": "20"}, "Slow down", 21),
        ({"RateLimit": '"api";r=9;t=5'}, "You can retry this action in about 1 hour.", 3601),
        ({}, "Slow down", 300),
    ],
)
def test_a_rate_limit_is_waited_out(hub, make, pauses, headers, message, seconds):
    hub.fail("commit", 429, message, headers)
    files = make("a.gguf")
    Destination(REPO).put(files)
    assert_has(hub, files)
    assert pauses == [seconds]


@pytest.mark.parametrize(
    ("kind", "status", "message", "remedy"),
    [
        ("batch", 403, "Private repository storage limit reached", "free some storage"),
        ("commit", 400, "Private repository storage limit reached", "free some storage"),
        ("commit", 403, "You may only open a pull request", "hf auth login"),
        ("upload", 413, "Too large", "--split-max-size"),
        ("validate", 400, "No such licence", "card's header"),
        ("commit", 429, "You can retry this action in 20 hours", "wait for the rate limit"),
    ],
)
def test_a_refusal_has_its_remedy_at_once(hub, make, pauses, kind, status, message, remedy):
    hub.fail(kind, status, message)
    with pytest.raises(OutputError, match=remedy):
        Destination(REPO).put(make("a.gguf", "README.md"))
    assert not pauses


def test_an_expired_link_is_replaced(hub, make):
    hub.fail("upload", 403, "Request has expired")
    files = make("a.gguf")
    Destination(REPO).put(files)
    assert_has(hub, files)


def test_no_secret_is_shown_or_kept(hub, make, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    echo = f"{mock_hub.TOKEN} failed at {hub.endpoint}/a?{mock_hub.SIGNATURE}"
    hub.fail("upload", 500, echo, times=1000)
    with pytest.raises(OutputError, match="answers 500") as raised:
        Destination(REPO).put(make("a.gguf"))
    shown = caplog.text + "".join(traceback.format_exception(raised.value))
    assert "/storage/" in caplog.text
    assert mock_hub.TOKEN not in shown
    assert mock_hub.SIGNATURE not in shown
    assert not bytes_in(tmp_path / "home")


def test_the_hubs_limits_are_kept(hub, make, monkeypatch):
    monkeypatch.setattr(uploader, "_LARGEST_FILE", 999)
    with pytest.raises(OutputError, match="--split-max-size"):
        Destination(REPO).put(make("a.gguf"))
    assert not hub.count("create")
    files = make(*(f"{number}.txt" for number in range(100)), size=0)
    Destination(REPO).put(files)
    assert_has(hub, files)
    assert hub.count("commit") == 2


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("name", "rights", "allowed"),
    [
        (REPO, {}, True),
        (REPO, {"role": "read"}, False),
        ("lab/M", {}, False),
        ("lab/M", {"organizations": {"lab": "read"}}, False),
        ("lab/M", {"organizations": {"lab": "write"}}, True),
        (REPO, {"role": "fineGrained", "scopes": {"me": ["repo.write"]}}, True),
        (REPO, {"role": "fineGrained", "scopes": {"me": ["repo.content.read"]}}, False),
        (REPO, {"role": "fineGrained", "scopes": {"me/Other": ["repo.write"]}}, False),
    ],
)
def test_access_is_checked_without_a_change(hub, name, rights, allowed, exists):
    vars(hub).update(rights)
    if exists:
        hub.repository(name).commit({})
    if allowed:
        Destination(name).require_access()
    else:
        with pytest.raises(OutputError, match=f"Cannot upload to {name}: .*write there"):
            Destination(name).require_access()
    assert {request.method for request in hub.requests} == {"GET"}


@pytest.mark.parametrize(("token", "cause"), [("", "no token"), ("hf_expired", "401")])
def test_a_token_is_needed(hub, monkeypatch, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(OutputError, match=f"{cause}.*hf auth login"):
        Destination(REPO).require_access()


def test_offline_is_refused_at_once(hub, monkeypatch, pauses):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OutputError, match="HF_HUB_OFFLINE is set"):
        Destination(REPO).require_access()
    assert not pauses


def test_a_fetched_file_is_checked_and_is_all_that_remains(hub, make, tmp_path):
    files = make("a.gguf")
    destination = Destination(REPO)
    destination.put(files)
    folder = tmp_path / "fetched"
    hub.corrupt("resolve", times=2)
    with pytest.raises(OutputError, match="another hash"):
        destination.fetch("a.gguf", folder)
    assert not list(folder.iterdir())
    fetched = destination.fetch("a.gguf", folder)
    assert list(folder.iterdir()) == [fetched]
    assert fetched.read_bytes() == files["a.gguf"][0].read_bytes()
    assert not bytes_in(tmp_path / "home")
    with pytest.raises(OutputError, match="not there"):
        destination.fetch("b.gguf", folder)


@pytest.mark.skipif(sys.platform == "win32", reason="It sends SIGINT.")
@pytest.mark.parametrize("xet", [False, True])
def test_ctrl_c_stops_an_upload_and_the_next_one_leaves_no_copy(hub, make, tmp_path, xet):
    hub.part_bytes = 1 << 20
    files = make("a.gguf", "b.gguf", size=2_000_000)
    command = [sys.executable, "-c", UPLOAD, *(path for path, _ in files.values())]
    home = tmp_path / "home"
    environment = hub.environment(home, xet)
    hub.stall("upload")
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            assert hub.stalled.wait(60)
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == -signal.SIGINT
        finally:
            process.kill()
    assert not hub.files(REPO)
    assert llama_tools.run(*command, env=environment, timeout=60) == ""
    assert_has(hub, files)
    assert any("/xorbs/" in request.path for request in hub.requests) == xet
    assert bytes_in(home) < 400_000
    kept = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert mock_hub.TOKEN.encode() not in kept


def test_a_refusal_that_comes_through_xet_has_its_remedy(hub, make, tmp_path):
    hub.fail("batch", 403, "Private repository storage limit reached", times=100)
    path, _ = make("a.gguf")["a.gguf"]
    environment = hub.environment(tmp_path / "home", xet=True)
    with pytest.raises(RuntimeError, match=r"OutputError: .*answers 403 .*; .*storage"):
        llama_tools.run(sys.executable, "-c", UPLOAD, path, env=environment, timeout=60)


def test_llama_cpp_finds_what_was_uploaded(hub, make, tmp_path):
    Destination(REPO).put(make("M-Q4_0.gguf", "M-Q8_0.gguf", "mmproj-M-F16.gguf"))
    environment = hub.environment(tmp_path / "reader")
    picked = llama_tools.hf_lookup(f"{REPO}:Q8_0", environment)
    assert picked == ("M-Q8_0.gguf", "mmproj-M-F16.gguf")
    assert llama_tools.cache_list(environment) == [f"{REPO}:Q8_0"]
    stranger = hub.environment(tmp_path / "stranger") | {"HF_TOKEN": ""}
    assert llama_tools.hf_lookup(f"{REPO}:Q8_0", stranger) == (None, None)


def test_the_mock_serves_a_folder_without_copying_it(hub, tmp_path):
    source = tmp_path / "source"
    (source / "deep").mkdir(parents=True)
    (source / "deep/model.safetensors").write_bytes(b"0123456789")
    hub.preload("lab/Source", source)
    assert hub.files("lab/Source")["deep/model.safetensors"].is_symlink()
    [file] = huggingface_hub.get_paths_info("lab/Source", ["deep/model.safetensors"])
    assert file.lfs.sha256 == hashlib.sha256(b"0123456789").hexdigest()
    url = huggingface_hub.hf_hub_url("lab/Source", file.path)
    assert huggingface_hub.get_session().get(url, headers={"Range": "bytes=2-4"}).content == b"234"


def test_the_hub_labels_known_types_only():
    labels = llama_tools.hub_labels(["M-UD-Q4_K_XL.gguf", "M-4.5bpw.gguf"])
    assert labels == {"M-UD-Q4_K_XL.gguf": "UD-Q4_K_XL", "M-4.5bpw.gguf": None}


def test_the_multimodal_tool_runs():
    assert "--mmproj" in llama_tools.run(llama_tools.mtmd_cli(), "--help")
