import json
import statistics
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from imatrix.errors import MismatchError, ModelError
from imatrix.evaluation import report
from imatrix.stages.evaluate import neighbours
from imatrix.stages.evaluate.run import evaluate
from tests.support import random_models as models

# llama-cpp-python's own Python code, which the product never imports.
EMBED = """
import json, sys, llama_cpp
texts, *paths = sys.argv[1:]
opened = (llama_cpp.Llama(p, embedding=True, n_threads=1, verbose=False) for p in paths)
print(json.dumps([[model.embed(text) for text in json.loads(texts)] for model in opened]))
"""


def bert(path):
    def finish(tensors):
        del tensors["output_norm.weight"], tensors["blk.0.attn_norm.weight"]
        del tensors["blk.0.ffn_norm.weight"]
        for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
            tensors[f"{name}.weight"] = np.ones(64, np.float32)
            tensors[f"{name}.bias"] = np.zeros(64, np.float32)
        tensors["position_embd.weight"] = tensors["token_embd.weight"][:64].copy()
        tensors["token_types.weight"] = np.zeros((2, 64), np.float32)

    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (64, 64))
    shapes |= {"ffn_up": (128, 64), "ffn_down": (64, 128)}
    sizes = {"layer_norm_eps": 1e-12, "causal_attention": False, "token_type_count": 2}
    options = {"width": 64, "layers": 1, "tied": True, "context_length": 64, "alter": finish}
    return models.build(path, "bert", sizes | pooled("MEAN"), lambda layer: shapes, **options)


def decoder(path):
    return models.dense(path, width=64, layers=1, settings=pooled("LAST"))


def pooled(name):
    return {"pooling_type": models.gguf.PoolingType[name]}


def plainly(base, model):
    """For each vector: its cosine, and the three figures of its neighbours."""

    def cosine(a, b):
        return np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)

    rows = []
    for me in range(len(base)):
        others = [index for index in range(len(base)) if index != me]
        a, b = (sorted(others, key=lambda i, v=v: -cosine(v[me], v[i])) for v in (base, model))
        nearest = min(10, len(others) // 2)
        spearman = statistics.correlation(*([order.index(i) for i in others] for order in (a, b)))
        kept = len({*a[:nearest]} & {*b[:nearest]}) / nearest
        rows.append([cosine(base[me], model[me]), a[0] == b[0], kept, spearman])
    return np.array(rows, float).T


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(3, 26), st.sampled_from([0, 0.3, 5]))
def test_the_neighbours_figures_equal_a_plain_loop(seed, count, noise):
    base, errors = np.random.default_rng(seed).normal(size=(2, count, 6))
    model = 3 * base + noise * errors
    found = np.vstack([neighbours.cosines(base, model), neighbours.agreement(base, model)])
    assert found == pytest.approx(plainly(base, model))


@pytest.mark.parametrize("make", [bert, decoder])
def test_an_embedding_model_is_judged_by_its_embeddings(peer, tmp_path, make):
    base, quantized, saved = make(tmp_path / "base.gguf"), tmp_path / "q4.gguf", tmp_path / "saved"
    peer.run("quantize", base, quantized, "Q4_0")
    letters = np.random.default_rng(0).choice(list("abcdefgh"), (24, 15))
    texts = ["".join(row) for row in letters]  # With BOS before it, each is one chunk.
    command = [sys.executable, "-c", EMBED, json.dumps(texts), base, quantized]
    cosines, *expected = plainly(*json.loads(subprocess.check_output(command)))

    evaluate(base, texts=["".join(texts)], ctx_size=16, threads=1, save_base=saved)
    result = evaluate(saved, quantized, threads=2)
    [score] = result.models
    assert 1 - score.cosine == pytest.approx(1 - cosines.mean(), rel=0.03)
    assert 1 - score.cosine_min == pytest.approx(1 - cosines.min(), rel=0.1)
    found = score.same_top, score.same_neighbours, score.rank_correlation
    assert found == pytest.approx(np.mean(expected, axis=1), abs=0.05)
    assert result.embeddings and f"{score.cosine:.6f}" in report.page(result)


def test_what_cannot_be_measured_is_refused(dense_model, tmp_path):
    embedder = decoder(tmp_path / "embedder.gguf")
    with pytest.raises(ModelError, match="no perplexity"):
        evaluate(embedder)
    with pytest.raises(MismatchError, match="same kind of output"):
        evaluate(dense_model, embedder, chunks=1)
    ranker = models.dense(tmp_path / "ranker.gguf", width=64, layers=1, settings=pooled("RANK"))
    with pytest.raises(ModelError, match="no next token"):
        evaluate(ranker, ranker)
