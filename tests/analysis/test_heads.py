import json
from pathlib import Path

import numpy as np
import pytest

import imatrix
from imatrix import FormatError, Imatrix, OptionError
from imatrix.formats.heads import head_counts
from imatrix.formats.model import read_model
from tests.support import random_models as models
from tests.support.imatrices import EXPERTS, HEADS, Q, entry
from tests.support.runs import QUICK

OUT = "blk.0.attn_output.weight"


def silence_head(weight, rows):
    def alter(tensors):
        tensors[f"blk.0.{weight}.weight"][rows] = 0

    return alter


def fused(path, **options):
    shapes = {"attn_qkv": (512, 256), "attn_output": (256, 256)}
    shapes |= {"ffn_up": (1024, 256), "ffn_down": (256, 512)}
    return models.build(path, "chatglm", {"head_count_kv": 2}, lambda layer: shapes, **options)


@pytest.mark.parametrize(
    ("build", "values", "rows", "silent"),
    [
        (models.dense, "attn_v", slice(64, 128), [2, 3]),  # Two heads share these values.
        (fused, "attn_qkv", slice(384, 448), [0, 1]),
        (models.mla, "attn_v_b", 1, [1]),
    ],
)
def test_the_heads_that_have_no_values_are_the_dead_ones(
    tmp_path, text_file, build, values, rows, silent
):
    model = build(tmp_path / "model.gguf", layers=1, alter=silence_head(values, rows))
    imatrix.collect(model, text_file, chunks=1, output=tmp_path / "a.gguf", **QUICK)
    matrix = imatrix.load(tmp_path / "a.gguf")
    assert matrix.metadata["attention_heads"][OUT] == 4
    assert matrix.by_head(OUT).shape == (4, 64)
    assert np.flatnonzero(matrix.by_head(OUT).sum(axis=1) == 0).tolist() == silent
    [row] = [row for row in imatrix.inspect(matrix)["heads"] if row["name"] == OUT]
    assert row["dead"] == silent
    if build is models.mla:
        assert (matrix.by_head(HEADS) == matrix[HEADS].importance).all()
    else:
        with pytest.raises(OptionError, match=f"all heads read the same input.*ask for {OUT}"):
            matrix.by_head(f"blk.0.{values}.weight")


def test_layers_may_differ_in_their_heads_or_have_none(tmp_path):
    def shapes(layer):
        return {"attn_output": (256, 256)} | ({"attn_q": (256, 256)} if layer != 1 else {})

    sizes = {"head_count": [2, 4, 8]}
    model = models.build(tmp_path / "model.gguf", "deci", sizes, shapes, layers=3)
    names = [f"blk.{layer}.attn_output.weight" for layer in range(3)]
    assert head_counts(read_model(model)) == dict(zip(names, [2, 0, 8], strict=True))
    theirs = Imatrix({name: entry(np.arange(256), 1) for name in names})
    matrix = imatrix.convert(theirs, tmp_path / "a.gguf", model=model)
    assert matrix.by_head(names[2])[:, 0].tolist() == list(range(0, 256, 32))
    with pytest.raises(OptionError, match="its layer has no attention"):
        matrix.by_head(names[1])


def test_llama_imatrixs_file_gets_its_heads_from_the_model_and_keeps_them(
    mla_model, peer_imatrix, tmp_path, cli
):
    theirs = peer_imatrix(mla_model)
    for name in (OUT, HEADS):
        with pytest.raises(FormatError, match=r"imatrix convert .* -m MODEL"):
            imatrix.load(theirs).by_head(name)
    assert "convert -m MODEL" in cli("inspect", theirs).stdout
    imatrix.convert(theirs, tmp_path / "a.gguf", model=mla_model)
    imatrix.convert(tmp_path / "a.gguf", tmp_path / "b.gguf")
    for inputs in ([theirs, tmp_path / "b.gguf"], [tmp_path / "b.gguf", theirs]):
        total = imatrix.merge(inputs)
        assert total.metadata["attention_heads"][OUT] == 4
        for name in (OUT, HEADS):
            expected = imatrix.load(theirs)[name].importance.reshape(4, -1)
            np.testing.assert_allclose(total.by_head(name), expected)


def test_stored_files_have_their_heads():
    folder = Path(__file__).parent.parent / "formats"
    assert imatrix.load(folder / "version-1.gguf").by_head(HEADS).tolist() == [[1, 2], [3, 4]]
    assert imatrix.load(folder / "version-1-heads.gguf").by_head(OUT).tolist() == [[1, 2], [3, 4]]
    earlier = Imatrix({OUT: entry([1, 2, 3, 4], 1)}, metadata={"model": {"heads": 4}})
    assert earlier.by_head(OUT).shape == (4, 1)


@pytest.mark.parametrize(
    ("name", "words"),
    [(EXPERTS, "it has experts"), ("output.weight", "not those of attention"), (Q, "no entry")],
)
def test_a_weight_without_heads_says_why(name, words):
    matrix = Imatrix({EXPERTS: entry([[1], [2]], [1, 1]), "output.weight": entry([1], 1)})
    with pytest.raises(OptionError, match=words):
        matrix.by_head(name)


def test_inspect_shows_a_layers_heads_beside_its_experts(tmp_path, cli):
    entries = {
        OUT: entry([2, 2, 0.02, 2, 60], 128),
        "blk.1.attn_output.weight": entry([1, 1, 1, 1, np.nan], 128),
        EXPERTS: entry(np.ones((7, 2)), [0, 0, 0, 100, 100, 100, 900]),
    }
    Imatrix(entries, metadata={"model": {"heads": 5}}).save(tmp_path / "a.gguf")
    lines = [
        " ".join(line.split()) for line in cli("inspect", tmp_path / "a.gguf").stdout.split("\n")
    ]
    start = lines.index("Layer Heads Range Dead Dominant Experts Range Dead Dominant")
    assert lines[start + 1 : start + 3] == ["0 5 0.01-30 2 4 7 0-9 0,1 +1 6", "1 5 1-1"]
    report = json.loads(cli("inspect", tmp_path / "a.gguf", "--json").stdout)
    assert report["heads"][1]["shares"] == [1, 1, 1, 1, None]
    assert report["experts"][0]["dead"] == [0, 1, 2]
