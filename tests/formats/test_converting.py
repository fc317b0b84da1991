import logging

import numpy as np
import pytest

from imatrix.errors import MismatchError, OutputError
from imatrix.formats.convert import convert
from imatrix.formats.imatrices import load
from tests.support.imatrices import EXPERTS, dat_bytes, full, plain, written


@pytest.fixture(scope="module")
def theirs(peer, mla_model, text_file, tmp_path_factory):
    """One run of llama-imatrix, in both of its formats."""
    folder = tmp_path_factory.mktemp("theirs")
    for kind in ("gguf", "dat"):
        options = ["-c", 64, "-b", 64, "--chunks", 2, "-t", 1, "--output-format", kind]
        peer.collect(mla_model, text_file, folder / f"a.{kind}", *options)
    return folder


def assert_same_importances(matrix, expected):
    assert matrix.keys() == expected.keys()
    for name, wanted in expected.items():
        np.testing.assert_allclose(matrix[name].importance.ravel(), wanted.importance.ravel(), 1e-6)


def test_gguf_to_dat_equals_llama_imatrixs_own_dat(theirs, tmp_path):
    convert(theirs / "a.gguf", tmp_path / "b.dat")
    assert_same_importances(load(tmp_path / "b.dat"), load(theirs / "a.dat"))


def test_a_dat_file_survives_the_way_to_gguf_and_back(theirs, mla_model, tmp_path):
    convert(theirs / "a.dat", tmp_path / "b.gguf", model=mla_model)
    convert(tmp_path / "b.gguf", tmp_path / "c.dat")
    assert_same_importances(load(tmp_path / "c.dat"), load(theirs / "a.dat"))


def test_the_model_tells_experts_from_heads(theirs, mla_model, tmp_path):
    convert(theirs / "a.dat", tmp_path / "b.gguf", model=mla_model)
    matrix = load(tmp_path / "b.gguf")
    assert_same_importances(matrix, load(theirs / "a.gguf"))
    experts, heads = matrix["blk.1.ffn_up_exps.weight"], matrix["blk.1.attn_k_b.weight"]
    assert experts.has_experts and experts.matrices == 4
    assert heads.per_head and heads.columns == 256


def test_splitting_finds_the_experts_never_seen(moe_model, tmp_path):
    source = written(tmp_path / "a.dat", dat_bytes([(EXPERTS, 3, [3] * 256 + [6] * 256 * 7)]))
    matrix = convert(source, tmp_path / "b.gguf", model=moe_model, chunk_size=10)
    assert matrix[EXPERTS].counts.tolist() == [0] + [30] * 7


def test_the_quantizer_makes_the_same_model_from_either_file(theirs, peer, mla_model, tmp_path):
    convert(theirs / "a.dat", tmp_path / "b.gguf", model=mla_model)
    weights = []
    for source in (theirs / "a.dat", tmp_path / "b.gguf", None):
        options = ["--imatrix", source] if source else []
        peer.run("quantize", *options, "--pure", mla_model, tmp_path / "q.gguf", "Q4_0", 1)
        weights.append((tmp_path / "q.gguf").read_bytes()[-1_000_000:])
    assert weights[0] == weights[1] != weights[2]


def test_another_model_is_refused(theirs, moe_model, tmp_path):
    with pytest.raises(MismatchError, match=r"values in the imatrix, and .* needs"):
        convert(theirs / "a.dat", tmp_path / "b.gguf", model=moe_model)
    with pytest.raises(MismatchError, match="none of this imatrix's tensors"):
        convert(plain("other"), tmp_path / "b.gguf", model=moe_model)


def test_the_model_is_never_overwritten(theirs, mla_model, tmp_path):
    model = written(tmp_path / "model.gguf", mla_model.read_bytes())
    with pytest.raises(OutputError, match="also an input"):
        convert(theirs / "a.dat", model, model=model)


def test_what_a_dat_file_loses_is_said(tmp_path, caplog):
    caplog.set_level(logging.INFO, "imatrix")
    convert(full(), tmp_path / "a.dat")
    for loss in ("count of each expert", "heads", "sums of x", "guesses", "chunk size", "model"):
        assert loss in caplog.text
    caplog.clear()
    convert(tmp_path / "a.dat", tmp_path / "b.dat")
    assert caplog.messages == []
