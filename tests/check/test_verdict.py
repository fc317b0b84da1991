import json

import gguf
import numpy as np
import pytest

from imatrix.encode.tensor_types import DEMANDING, choose_types, requires_entry
from imatrix.encode.verdict import check
from imatrix.errors import OptionError
from imatrix.formats.imatrices import load
from imatrix.formats.model import read_model
from imatrix.ggml_types import FILE_TYPES
from imatrix.matrix import Entry, Imatrix
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch
from tests.support import random_models as models

Q, V, NORM = "blk.0.attn_q.weight", "blk.0.attn_v.weight", "blk.0.attn_norm.weight"
EXPERTS = "blk.1.ffn_up_exps.weight"


def found(verdict):
    return {(problem.tensor, problem.kind, problem.severity) for problem in verdict.problems}


def without(name):
    return lambda matrix: matrix.entries.pop(name)


def filled(name, columns, value=1.0):
    return lambda matrix: matrix.entries.update(
        {name: Entry(np.full((1, columns), value), None, [1])}
    )


def test_a_sound_file_has_no_problems(peer_imatrix, dense_model):
    verdict = check(peer_imatrix(dense_model), dense_model)
    assert verdict.ok
    assert verdict.problems == []


@pytest.mark.parametrize(
    ("spoil", "kind", "expected"),
    [
        (without(Q), "Q2_K_S", (Q, "missing", "error")),
        (without(Q), "Q2_K", (Q, "missing", "warning")),
        (without(Q), "IQ3_XS", (Q, "missing", "error")),
        (without(V), "IQ3_XS", (V, "missing", "warning")),  # That mixture spares attn_v.
        (filled(Q, 255), "Q8_0", (Q, "size", "error")),
        (filled(Q, 255), "F32", (Q, "size", "warning")),  # It is only copied.
        (filled("output.weight", 255), "Q4_0", ("output.weight", "size", "error")),
        (filled("token_embd.weight", 255), "Q4_0", ("token_embd.weight", "size", "warning")),
        (filled(NORM, 255), "Q4_0", (NORM, "size", "warning")),
        (filled(Q, 256, np.inf), "Q8_0", (Q, "non-finite", "error")),
        (filled("other.weight", 4, np.nan), "Q8_0", ("other.weight", "non-finite", "error")),
        (filled("other.weight", 4), "Q4_0", ("other.weight", "unused", "warning")),
        (filled(Q, 256, 0.0), "Q2_K_S", (Q, "zeros", "warning")),
        (filled(Q, 256, -1.0), "Q4_0", (Q, "negative", "warning")),
        (filled(Q, 256, -1.0), "IQ3_S", (Q, "negative", "error")),
    ],
)
def test_the_verdict_is_what_llama_quantize_does(
    peer_imatrix, peer_accepts, thin_model, tmp_path, spoil, kind, expected
):
    matrix, path = load(peer_imatrix(thin_model)), tmp_path / "spoilt.gguf"
    spoil(matrix)
    matrix.save(path)
    verdict = check(path, thin_model, kind)
    assert expected in found(verdict)
    assert verdict.ok == (expected[2] == "warning") == peer_accepts(path, thin_model, kind)


def test_embeddings_in_a_type_that_ggml_cannot_make_blind_are_an_error(
    peer_imatrix, peer_accepts, thin_model
):
    path = peer_imatrix(thin_model)
    verdict = check(path, thin_model, "Q8_0", token_embedding_type="iq2_xxs")
    assert found(verdict) == {("token_embd.weight", "missing", "error")}
    assert not peer_accepts(path, thin_model, "Q8_0", "--token-embedding-type", "iq2_xxs")


def test_rows_too_short_for_a_low_bit_type_need_no_entry(smollm2):
    # SmolLM2's rows are 576 long, except ffn_down's, which are 1536.
    only = Imatrix({"blk.0.attn_k.weight": Entry(np.ones((1, 576)), None, [1])})
    problems = found(check(only, smollm2, "Q2_K_S"))
    assert (Q, "missing", "warning") in problems
    assert ("blk.29.ffn_down.weight", "missing", "error") in problems


def test_a_forced_type_whose_blocks_do_not_divide_the_rows_is_an_error(smollm2):
    only = Imatrix({Q: Entry(np.ones((1, 576)), None, [1])})
    verdict = check(only, smollm2, "Q4_0", token_embedding_type="q4_k")
    assert ("token_embd.weight", "type", "error") in found(verdict)


def test_the_demanding_types_require_all_that_any_type_does(tmp_path, moe_model, mla_model):
    deep = models.dense(tmp_path / "deep.gguf", layers=8, weight_type="F16")
    recipes = [Recipe(kind) for kind in FILE_TYPES]
    for model in (deep, moe_model, mla_model):
        plans = choose_types(read_model(model), recipes, with_imatrix=True, launch=Launch())
        required = {
            recipe.type: {choice.name for choice in choices if requires_entry(choice, recipe)}
            for recipe, choices in zip(recipes, plans, strict=True)
        }
        demanded = set().union(*(required[kind] for kind in DEMANDING))
        assert demanded
        assert demanded == set().union(*required.values())


def test_without_a_type_a_tensor_that_only_some_types_require_is_an_error(peer_imatrix, thin_model):
    matrix = load(peer_imatrix(thin_model))
    del matrix.entries[V]
    assert found(check(matrix, thin_model)) == {(V, "missing", "error")}


@pytest.mark.parametrize("name", ["deepseek4-moe", "deepseek2-moe", "mamba2-dense", "hy_v4-moe"])
def test_the_verdict_on_llama_imatrix_files_holds_in_the_zoo(zoo, peer_imatrix, peer_accepts, name):
    path = peer_imatrix(zoo[name], "--chunks", 2)
    assert check(path, zoo[name], "Q2_K_S").ok == peer_accepts(path, zoo[name], "Q2_K_S")


def test_a_file_without_the_standard_keys_is_an_error(peer_accepts, thin_model, tmp_path):
    path = tmp_path / "bare.gguf"
    writer = gguf.GGUFWriter(path, "none")
    writer.add_string("general.type", "imatrix")
    writer.add_tensor(f"{Q}.in_sum2", np.ones(256, np.float32))
    writer.add_tensor(f"{Q}.counts", np.ones(1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert (None, "metadata", "error") in found(check(path, thin_model, "Q8_0"))
    assert not peer_accepts(path, thin_model, "Q8_0")


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_an_unseen_expert_is_a_warning_in_either_format(peer_imatrix, moe_model, tmp_path, suffix):
    matrix, path = load(peer_imatrix(moe_model)), tmp_path / f"unseen.{suffix}"
    matrix[EXPERTS].counts[3] = matrix[EXPERTS].squares[3] = 0
    matrix.save(path)
    verdict = check(path, moe_model)
    assert verdict.ok
    assert (EXPERTS, "unseen-experts", "warning") in found(verdict)


def test_a_neutral_entry_is_shown_as_such(peer_imatrix, thin_model):
    matrix = load(peer_imatrix(thin_model))
    matrix.entries[Q] = Entry(np.zeros((1, 256)), None, [0])
    matrix.metadata["neutral"] = [Q]
    assert found(check(matrix, thin_model)) == {(Q, "neutral", "note")}


def test_another_model_is_told_by_shapes(peer_imatrix, dense_model, smollm2):
    verdict = check(peer_imatrix(dense_model), smollm2, "Q8_0")
    assert (verdict.problems[0].kind, verdict.problems[0].severity) == ("other-model", "error")


def test_another_model_of_the_same_shapes_is_told_by_the_record(peer_imatrix, thin_model, tmp_path):
    matrix = load(peer_imatrix(thin_model))
    matrix.metadata["model"] = read_model(thin_model).identity()
    sibling = models.dense(tmp_path / "sibling.gguf", layers=1, seed=1)
    assert found(check(matrix, sibling)) == {(None, "other-model", "warning")}


def test_the_same_model_at_another_precision_is_no_mismatch(
    peer, peer_imatrix, thin_model, tmp_path
):
    matrix = load(peer_imatrix(thin_model))
    matrix.metadata["model"] = read_model(thin_model).identity()
    peer.run("quantize", thin_model, tmp_path / "q8.gguf", "Q8_0")
    assert check(matrix, tmp_path / "q8.gguf").problems == []


def test_a_model_that_the_engine_does_not_know_is_an_error(peer_imatrix, thin_model, tmp_path):
    odd = models.build(tmp_path / "odd.gguf", "unheard-of", {}, lambda layer: models.ATTENTION)
    [problem] = check(peer_imatrix(thin_model), odd).problems
    assert (problem.kind, problem.severity) == ("model", "error")
    assert "unheard-of" in problem.message


def test_a_misspelt_type_is_refused_with_the_known_ones(peer_imatrix, thin_model):
    with pytest.raises(OptionError, match="Q4_K_M"):
        check(peer_imatrix(thin_model), thin_model, "Q4KM")


def test_the_command_fails_until_the_file_is_mended(cli, peer_imatrix, thin_model, tmp_path):
    matrix, path, mended = load(peer_imatrix(thin_model)), tmp_path / "a.dat", tmp_path / "b.gguf"
    del matrix.entries[Q]
    matrix.save(path)

    done = cli("check", path, "-m", thin_model, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"]) == (1, False)
    [problem] = result["problems"]
    assert problem.keys() == {"tensor", "kind", "severity", "message"}

    assert cli("check", path, "-m", thin_model, "--fix").returncode == 2
    done = cli("check", path, "-m", thin_model, "--fix", "-o", mended)
    assert done.returncode == 0
    assert f"filled: {Q}" in done.stdout
    assert Q in load(mended)
