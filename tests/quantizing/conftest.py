import pytest

from tests import models


@pytest.fixture(autouse=True)
def unwrapped_lines(monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")


@pytest.fixture(scope="session")
def peer_imatrix(peer, text_file, tmp_path_factory):
    """Gives llama-imatrix's file for a model, made once."""
    made = {}

    def make(model, *arguments):
        if (model, arguments) not in made:
            output = tmp_path_factory.mktemp("imatrix") / "peer.gguf"
            small = "-t", 1, "-c", 128, "--chunks", 8
            made[model, arguments] = peer.collect(model, text_file, output, *small, *arguments)
        return made[model, arguments]

    return make


@pytest.fixture(scope="session")
def peer_accepts(peer, tmp_path_factory):
    """Whether llama-quantize really succeeds."""
    output = tmp_path_factory.mktemp("accepted") / "model.gguf"

    def run(imatrix, model, kind, *options):
        arguments = "--allow-requantize", *options, "--imatrix", imatrix, model, output, kind
        return peer.run("quantize", *arguments, check=False).returncode == 0

    return run


@pytest.fixture(scope="session")
def thin_model(tmp_path_factory):
    """One layer, for types that are slow to encode."""
    return models.dense(tmp_path_factory.mktemp("model") / "thin.gguf", layers=1)
