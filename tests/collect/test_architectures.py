"""Models that are not a plain decoder. `python -m scripts.zoo` does the whole zoo."""

import logging
import re

import gguf
import numpy as np
import pytest

import imatrix
from tests.support import architectures as trials, random_models as models, rows
from tests.support.runs import QUICK, assert_same, smallest_budget

KINDS = {
    "deepseek4-moe": "a weight that is 2-D in the file and 3-D in the graph, and output_hc_*",
    "gemma4-dense": "layers that read an earlier one's cache, and weights that are never used",
    "qwen3-dense": "a classifier, which sees one row a chunk",
    "plamo2-dense": "hybrid",
    "mamba2-dense": "recurrent",
    "llada-moe-moe": "diffusion",
    "hrm_text-dense": "weights that are used again and again",
    "minilm": "an encoder",
    "t5": "an encoder and a decoder",
}
SEE_AHEAD = ("llada-moe-moe", "minilm", "t5")
# Where the comparison with llama-imatrix is expected to fall short. Elsewhere it is whole.
PEERS_FAULTS = {
    "deepseek4-moe": ["peer lacks entries", "peer's fails Q2_K_S"],
    "gemma4-dense": ["peer lacks entries", "peer's fails Q2_K_S"],
    "qwen3-dense": ["peer lacks entries"],
    "minilm": ["peer aborts"],
    "t5": ["peer aborts"],
}


@pytest.mark.parametrize("name", KINDS)
def test_a_model_of_each_kind_is_right_and_quantizes(name):
    # The steps hold the assertions: against the peer, a naive collector and llama-quantize.
    notes = trials.examine(trials.models()[name]).split(", ")
    remarks = [note for note in notes if not re.fullmatch(r"\w+ \de[-+]\d+|\d+ \w+", note)]
    assert remarks == PEERS_FAULTS.get(name, [])
    assert any(note.endswith(" placed") for note in notes) == (name not in SEE_AHEAD)


def tensors_of(path):
    reader = gguf.GGUFReader(path)
    return {tensor.name: tensor.data.astype(float) for tensor in reader.tensors}


def test_bert_matches_a_forward_pass_in_numpy(minilm):
    words = np.random.default_rng(0).integers(1000, 20000, 62)
    with imatrix.Collector(minilm, **QUICK) as collector:
        collector.add_tokens(words)
        ours = collector.result()
    w, expected = tensors_of(minilm), {}

    def linear(x, name):
        expected[f"{name}.weight"] = (x**2).sum(0)
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-12)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["token_embd.weight"][[101, *words, 102]]  # [CLS] and [SEP].
    x = norm(x + w["position_embd.weight"][:64] + w["token_types.weight"][0], "token_embd_norm")
    for block in (f"blk.{layer}" for layer in range(6)):
        q, k, v = (linear(x, f"{block}.attn_{n}").reshape(64, 12, 32) for n in "qkv")
        scores = np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(32))
        mixed = np.einsum("hij,jhd->ihd", scores / scores.sum(2, keepdims=True), v).reshape(64, -1)
        x = norm(x + linear(mixed, f"{block}.attn_output"), f"{block}.attn_output_norm")
        up = linear(x, f"{block}.ffn_up")
        up *= (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2
        x = norm(x + linear(up, f"{block}.ffn_down"), f"{block}.layer_output_norm")
    assert ours.keys() == expected.keys()
    for name, squares in expected.items():
        assert np.abs(ours[name].squares[0] - squares).sum() < 5e-3 * squares.sum(), name


def test_t5s_decoder_gets_the_encoders_chunk_shifted_right(t5):
    words = np.random.default_rng(0).integers(100, 20000, 63)
    with imatrix.Collector(t5, **QUICK) as collector:
        collector.add_tokens(words)
        ours = collector.result()
    w = tensors_of(t5)
    for stack, tokens in (("enc", [*words, 1]), ("dec", [0, *words])):  # </s>, and the pad token.
        x = w["token_embd.weight"][tokens]
        x *= w[f"{stack}.blk.0.attn_norm.weight"] / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6)
        assert ours[f"{stack}.blk.0.attn_q.weight"].squares[0] == pytest.approx((x**2).sum(0), 1e-4)
    assert ours["dec.blk.5.cross_attn_k.weight"].counts.tolist() == [64]


def add_nextn(tensors):
    random = np.random.default_rng(7)
    shapes = {"eh_proj": (256, 512), "shared_head_head": (512, 256), "enorm": 256, "hnorm": 256}
    for name, shape in shapes.items():
        tensors[f"blk.2.nextn.{name}.weight"] = random.normal(size=shape).astype(np.float32) / 16


def keeping(wanted):
    def alter(tensors):
        add_nextn(tensors)
        for name in [name for name in tensors if name.startswith("blk.") and not wanted(name)]:
            del tensors[name]

    return alter


@pytest.fixture(scope="module")
def nextn(tmp_path_factory):
    """One model whole, and as a trunk and a draft."""
    folder, options = tmp_path_factory.mktemp("nextn"), {"layers": 3}
    with_layer = {"settings": {"nextn_predict_layers": 1}, **options}
    trunk = {"settings": {"block_count": 2}, "alter": keeping(lambda name: ".2." not in name)}
    return {
        "whole": models.mla(folder / "whole.gguf", alter=add_nextn, **with_layer),
        "trunk": models.mla(folder / "trunk.gguf", **trunk, **options),
        "draft": models.mla(
            folder / "draft.gguf", alter=keeping(lambda n: ".2." in n), **with_layer
        ),
    }


def test_nextn_matches_llama_imatrix_whole_split_and_streamed(nextn, text_file, peer, tmp_path):
    flags = "-c", 64, "-b", 64, "--chunks", 2, "--nextn", "--process-output"
    theirs = imatrix.load(peer.collect(nextn["whole"], text_file, tmp_path / "peer.gguf", *flags))
    assert theirs["blk.2.nextn.eh_proj.weight"].counts.tolist() == [126]
    options = QUICK | {"chunks": 2, "process_output": True, "nextn": True}
    ours = imatrix.collect(nextn["whole"], text_file, output=tmp_path / "ours.gguf", **options)
    assert_same(ours, theirs, 1e-4)
    assert gguf.GGUFReader(tmp_path / "ours.gguf").fields["imatrix.n_layer_nextn"].contents() == 1
    options |= {"model_draft": nextn["draft"]}
    budget = smallest_budget(nextn["trunk"], text_file, **options)
    assert_same(imatrix.collect(nextn["trunk"], text_file, max_memory=budget, **options), ours)


def test_a_nextn_layers_rows_begin_at_the_second_token(nextn, text_file):
    options = QUICK | {"chunks": 1, "nextn": True, "ubatch_size": 24}
    batches = list(imatrix.activations(nextn["whole"], text_file, **options))
    rows.assert_sums_equal(batches, imatrix.collect(nextn["whole"], text_file, **options))
    for name, first in (("blk.2.nextn.eh_proj.weight", 1), ("blk.1.attn_output.weight", 0)):
        positions = np.concatenate([batch.position for batch in batches if batch.name == name])
        assert positions.tolist() == list(range(first, 64))


def test_a_nextn_layer_that_is_not_run_is_neutral_and_quantizes(
    nextn, text_file, peer, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    imatrix.collect(nextn["whole"], text_file, chunks=1, output=tmp_path / "out.gguf", **QUICK)
    assert "--nextn runs the NextN layer" in caplog.text
    found = imatrix.load(tmp_path / "out.gguf")
    assert "blk.2.ffn_up_exps.weight" in found.neutral
    assert found.neutral == {name for name in found if name.startswith("blk.2.")}
    assert not {"token_embd.weight", "output.weight"} & found.keys()
    peer.run(
        "quantize", "--imatrix", tmp_path / "out.gguf", nextn["whole"], tmp_path / "q", "Q2_K_S"
    )


@pytest.mark.parametrize(
    ("model", "draft", "words"),
    [("whole", "draft", "has its own NextN"), ("trunk", "trunk", "not a NextN draft")],
)
def test_a_wrong_draft_is_refused(model, draft, words, nextn):
    with pytest.raises(imatrix.ImatrixError, match=words):
        imatrix.collect(nextn[model], model_draft=nextn[draft], **QUICK)


def test_a_draft_of_another_model_is_refused(nextn, dense_model):
    with pytest.raises(imatrix.MismatchError, match="draft of another model"):
        imatrix.collect(dense_model, model_draft=nextn["draft"], **QUICK)
