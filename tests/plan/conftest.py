import pytest

import imatrix
from tests.support import random_models as models


@pytest.fixture(scope="session")
def quick(text_file):
    return {"files": text_file, "ctx_size": 64, "chunks": 6, "threads": 1}


@pytest.fixture(scope="session")
def measured(tmp_path_factory, quick):
    """A model in which the feed-forward block of layer 1 does next to nothing, and its file."""

    def muffle(tensors):
        tensors["blk.1.ffn_down.weight"] *= 0.01

    folder = tmp_path_factory.mktemp("measured")
    model = models.dense(folder / "model.gguf", layers=3, weight_type="BF16", alter=muffle)
    imatrix.plan(model, None, "4bpw", sensitivities=folder / "s.json", check=False, **quick)
    return model, folder / "s.json"


@pytest.fixture(scope="session")
def matrix(measured, peer_imatrix):
    return peer_imatrix(measured[0], "--process-output")
