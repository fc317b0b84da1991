import pytest

from imatrix.stages.evaluate.run import evaluate
from tests.evaluate.results import SMALL


@pytest.fixture(scope="session")
def quantized(peer, dense_model, tmp_path_factory):
    """A coarse model and a fine one."""
    paths = [tmp_path_factory.mktemp("model") / f"{kind}.gguf" for kind in ("Q4_0", "Q8_0")]
    for path in paths:
        peer.run("quantize", dense_model, path, path.stem)
    return paths


@pytest.fixture(scope="session")
def result(dense_model, quantized, text_file, tmp_path_factory):
    base = tmp_path_factory.getbasetemp() / "saved.base"
    return evaluate(dense_model, *quantized, files=text_file, save_base=base, **SMALL)


@pytest.fixture(scope="session")
def saved(result, tmp_path_factory):
    """The base of `result`."""
    return tmp_path_factory.getbasetemp() / "saved.base"
