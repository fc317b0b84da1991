import json
from pathlib import Path

import pytest

import imatrix
from imatrix.errors import FormatError, MismatchError
from tests.calibration import killed

VERSION_1 = Path(__file__).with_name("sensitivities-1.json")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    killed.prepare(folder := tmp_path_factory.mktemp("fixed"))
    return folder / "model.gguf"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_read_however_it_was_saved(model, tmp_path, encoding):
    text = VERSION_1.read_text()
    (tmp_path / "s").write_text(text, encoding, newline="\r\n")
    plan = imatrix.plan(model, None, "4bpw", sensitivities=tmp_path / "s")
    costs = json.loads(text)["standard"]
    assert plan.predicted_kld == pytest.approx(sum(costs[n][plan.types[n]] for n in costs))


def test_another_models_file_is_refused_and_kept(dense_model):
    before = VERSION_1.read_bytes()
    with pytest.raises(MismatchError, match="measured on another model"):
        imatrix.plan(dense_model, None, "4bpw", sensitivities=VERSION_1)
    assert VERSION_1.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "no file of sensitivities"),
        (lambda text: text[:900], "no file of sensitivities"),
        (lambda text: "[]", "other JSON"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade imatrix"),
        (lambda text: text.replace('"chunks"', '"other"'), "lacks 'chunks'"),
        (lambda text: text.replace('"Q4_K": ', '"Q4_K": -'), "negative or no number"),
    ],
)
def test_a_damaged_file_is_named(model, tmp_path, change, message):
    (tmp_path / "s").write_text(change(VERSION_1.read_text()))
    with pytest.raises(FormatError, match=message):
        imatrix.plan(model, None, "4bpw", sensitivities=tmp_path / "s")
