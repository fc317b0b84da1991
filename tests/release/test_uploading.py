"""Releases that upload each model to a mock Hub, and delete it here."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import imatrix
from imatrix.errors import OutputError
from tests.release.test_run import SMALL, contents, tiny
from tests.support import mock_hub

REPO = "me/Tiny-GGUF"
OPTIONS = SMALL | {"types": ["Q4_0", "Q5_0", "Q8_0"], "test_chunks": 2, "split_max_size": "200K"}
RELEASING = "import imatrix, json, sys; imatrix.release(**json.loads(sys.argv[1]))"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("model") / "Tiny-BF16.gguf")


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """The files of the same release without an upload."""
    folder = tmp_path_factory.mktemp("whole")
    imatrix.release(model, folder, repo=REPO, **OPTIONS)
    return contents(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub.serving(tmp_path / "hub") as hub:
        hub.use(monkeypatch, tmp_path / "home")
        yield hub


def uploaded(hub):
    files = {name: path for name, path in hub.files(REPO).items() if name != ".gitattributes"}
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}


def models_in(folder):
    return [
        path
        for path in folder.rglob("*")
        if path.is_file() and path.read_bytes()[:4] == b"GGUF" and path.suffix != ".imatrix"
    ]


def test_a_release_fits_a_disk_with_room_for_one_model(model, whole, hub, tmp_path, monkeypatch):
    folder, usage, stages = tmp_path / "out", shutil.disk_usage(tmp_path), set()

    def small_disk(path):
        used = sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())
        return usage._replace(free=420_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    with pytest.raises(OutputError, match="add --upload"):
        imatrix.release(model, folder, **OPTIONS)
    assert not hub.requests
    hub.fail("commit", status=403)  # It leaves a finished model, and so less room for the next run.
    with pytest.raises(OutputError, match="403"):
        imatrix.release(model, folder, upload=REPO, **OPTIONS)
    result = imatrix.release(model, folder, upload=REPO, **OPTIONS)
    assert uploaded(hub) == whole and hub.is_private(REPO) and not models_in(folder)
    assert result.uploaded_to.endswith(REPO)
    token = os.environ["HF_TOKEN"].encode()
    assert not [path for path in folder.rglob("*") if path.is_file() and token in path.read_bytes()]

    commits = hub.count("commit")
    watch = {"progress": lambda report: stages.add(report.description)}
    again = imatrix.release(model, folder, upload=REPO, public=True, **OPTIONS | watch)
    assert all(file.done for file in again.schedule.files) and again.models == result.models
    assert (stages, hub.count("commit"), hub.is_private(REPO)) == (set(), commits, False)


def test_an_uploaded_model_is_fetched_and_not_made_again(model, hub, tmp_path):
    options, stages = OPTIONS | {"types": "Q8_0", "upload": REPO}, set()
    imatrix.release(model, tmp_path / "out", **options)
    options |= {"test_chunks": 3, "progress": lambda report: stages.add(report.description)}
    imatrix.release(model, tmp_path / "out", **options)
    assert stages == {"Evaluating"} and not models_in(tmp_path / "out")

    imatrix.release(model, tmp_path / "out", **options | {"split_max_size": None})
    assert [name for name in uploaded(hub) if "Q8_0" in name] == ["Tiny-Q8_0.gguf"]


def test_nothing_is_deleted_that_the_hub_has_not_confirmed(model, whole, hub, tmp_path):
    hub.corrupt("upload")
    with pytest.raises(OutputError):
        imatrix.release(model, tmp_path / "out", upload=REPO, **OPTIONS)
    assert contents(tmp_path / "out")["Tiny-Q4_0.gguf"] == whole["Tiny-Q4_0.gguf"]


def test_a_dry_run_or_a_refusal_changes_nothing_on_the_hub(model, hub, tmp_path):
    imatrix.release(model, tmp_path / "out", upload=REPO, dry_run=True, **OPTIONS)
    with pytest.raises(OutputError):
        imatrix.release(model, tmp_path / "out", upload="stranger/Tiny", **OPTIONS)
    assert not hub.count("create") + hub.count("commit") and not (tmp_path / "out").exists()


@pytest.mark.skipif(os.name != "posix", reason="It needs SIGKILL.")
def test_killed_around_each_kind_of_request_it_ends_with_the_same_files(
    model, whole, hub, tmp_path
):
    given = json.dumps(
        OPTIONS | {"model": str(model), "output": str(tmp_path / "out"), "upload": REPO}
    )
    runs = []

    def killed_at(kind, after):
        hub.on(kind, lambda *_: os.killpg(runs[-1].pid, signal.SIGKILL), after=after)
        runs.append(subprocess.Popen([sys.executable, "-c", RELEASING, given], process_group=0))
        assert runs[-1].wait() == -signal.SIGKILL, (kind, after)
        assert uploaded(hub).items() <= whole.items()

    for kind, after in [("create", True), ("upload", False), ("upload", True), ("commit", False)]:
        killed_at(kind, after)
    while "README.md" not in uploaded(hub):
        killed_at("commit", after=True)
    assert len(runs) >= 7
    imatrix.release(model, tmp_path / "out", upload=REPO, **OPTIONS)
    assert uploaded(hub) == whole and not models_in(tmp_path / "out")
