import json
import re
from pathlib import Path

import pytest

import imatrix
from imatrix.errors import FormatError, MismatchError
from tests.pipeline import killed
from tests.support import random_models as models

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
        (lambda text: text.replace('"version": 1', '"version": 3'), "upgrade imatrix"),
        (lambda text: text.replace('"chunks"', '"other"'), "lacks 'chunks'"),
        (lambda text: text.replace('"Q4_K": ', '"Q4_K": -'), "negative or no number"),
        (lambda text: re.sub(r'"chunks": \d+', '"chunks": 2e999', text), "infinity"),
        (lambda text: re.sub(r'"chunk_size": \d+', '"chunk_size": 0', text), "make no sense"),
        (lambda text: json.dumps(json.loads(text) | {"standard": {}, "refined": {}}), "empty"),
    ],
)
def test_a_damaged_file_is_named(model, tmp_path, change, message):
    (tmp_path / "s").write_text(change(VERSION_1.read_text()))
    with pytest.raises(FormatError, match=message):
        imatrix.plan(model, None, "4bpw", sensitivities=tmp_path / "s")


def test_a_changed_digit_is_noticed(measured, tmp_path):
    content = json.loads(measured[1].read_text())
    content["standard"]["output.weight"]["Q4_K"] *= 2
    (tmp_path / "s").write_text(json.dumps(content))
    with pytest.raises(FormatError, match=r"checksum.*delete it"):
        imatrix.plan(measured[0], None, "4bpw", sensitivities=tmp_path / "s")


def test_a_model_with_one_other_expert_is_another(tmp_path, quick):
    def other_expert(tensors):
        tensors["blk.0.ffn_up_exps.weight"][0] *= -1

    model = models.moe(tmp_path / "model", width=64)
    variant = models.moe(tmp_path / "variant", width=64, alter=other_expert)
    options = quick | {"sensitivities": tmp_path / "s", "check": False, "chunks": 1}
    imatrix.plan(model, None, "6bpw", **options)
    with pytest.raises(MismatchError, match="another model"):
        imatrix.plan(variant, None, "6bpw", **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"chunks": 3}, "--chunks 6"), ({"ctx_size": 32}, "--ctx-size 64"), ({"texts": "a"}, "text")],
)
def test_an_option_that_would_have_no_effect_is_refused(measured, quick, change, words):
    model, file = measured
    imatrix.plan(model, None, "4bpw", sensitivities=file, **quick)
    with pytest.raises(MismatchError, match=f"{words}.* no effect"):
        imatrix.plan(model, None, "4bpw", sensitivities=file, **quick | change)


def test_a_file_of_version_2_is_read(model):
    file = VERSION_1.with_name("sensitivities-2.json")
    plan = imatrix.plan(model, None, "4bpw", sensitivities=file)
    costs = json.loads(file.read_text())["standard"]
    assert plan.predicted_kld == pytest.approx(sum(costs[n][plan.types[n]] for n in costs))
