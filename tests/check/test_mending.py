import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from imatrix.analysis import suspects
from imatrix.encode.verdict import check
from imatrix.errors import MismatchError, OutputError
from imatrix.formats.imatrices import load
from imatrix.matrix import Entry
from imatrix.tools.fix import fix, guess_from
from tests.support import random_models as models
from tests.support.imatrices import dat_bytes, written

Q = "blk.0.attn_q.weight"
GATE, UP, FUSED = (f"blk.1.ffn_{kind}_exps.weight" for kind in ("gate", "up", "gate_up"))
HEADS = "blk.0.attn_k_b.weight"


def changed(mended):
    return {(change.tensor, change.kind) for change in mended.changes}


def test_a_sound_file_is_left_as_it_is(peer_imatrix, mla_model):
    before = load(peer_imatrix(mla_model))
    mended = fix(before, mla_model)
    assert mended.changes == []
    assert mended.imatrix.keys() == before.keys()
    for name, entry in before.items():
        assert np.array_equal(mended.imatrix[name].importance.ravel(), entry.importance.ravel())


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_the_mended_copy_quantizes(peer_imatrix, peer_accepts, moe_model, tmp_path, suffix):
    matrix, broken = load(peer_imatrix(moe_model)), tmp_path / f"broken.{suffix}"
    del matrix.entries[Q], matrix.entries["blk.0.ffn_down_exps.weight"]
    matrix.entries["blk.1.attn_q.weight"] = Entry(np.ones((1, 100)), None, [5])
    matrix.entries["output.weight"] = Entry(np.ones((1, 100)), None, [5])
    matrix[UP].squares[2, 7] = np.nan
    matrix.save(broken)
    assert not peer_accepts(broken, moe_model, "Q2_K_S")

    output = tmp_path / f"mended.{suffix}"
    assert changed(fix(broken, moe_model, output)) == {
        (Q, "filled"),
        ("blk.0.ffn_down_exps.weight", "filled"),
        ("blk.1.attn_q.weight", "filled"),
        ("output.weight", "removed"),
        (UP, "repaired"),
    }
    assert peer_accepts(output, moe_model, "Q2_K_S")
    assert check(output, moe_model).ok


def test_the_embeddings_and_the_head_get_no_entry(peer_imatrix, dense_model):
    assert not {"token_embd.weight", "output.weight"} & set(
        fix(peer_imatrix(dense_model), dense_model).imatrix
    )


def test_a_fused_entry_serves_the_split_pair(peer_imatrix, moe_model):
    matrix = load(peer_imatrix(moe_model))
    matrix.entries[FUSED] = matrix.entries.pop(GATE)
    del matrix.entries[UP]
    mended = fix(matrix, moe_model)
    assert changed(mended) == {(GATE, "renamed"), (UP, "renamed")}
    assert FUSED not in mended.imatrix
    assert FUSED in matrix  # The caller's own is untouched.
    for name in (GATE, UP):
        assert np.array_equal(mended.imatrix[name].squares, matrix[FUSED].squares)


def test_the_split_pair_serves_a_fused_tensor(peer_imatrix, peer_accepts, mla_model, tmp_path):
    def fuse(tensors):
        tensors[FUSED] = np.concatenate([tensors.pop(GATE), tensors.pop(UP)], axis=1)

    fused, output = models.mla(tmp_path / "fused.gguf", alter=fuse), tmp_path / "mended.gguf"
    mended = fix(peer_imatrix(mla_model), fused, output)
    assert changed(mended) == {(FUSED, "renamed")}
    assert not {GATE, UP} & set(mended.imatrix)
    truth = load(peer_imatrix(fused))[FUSED]
    np.testing.assert_allclose(load(output)[FUSED].importance, truth.importance, rtol=1e-4)
    assert peer_accepts(output, fused, "Q2_K_S")


@pytest.mark.parametrize("alias", [f"{Q} (reshaped)", f"CUDA0#{Q}#0"])
def test_an_entry_under_a_views_name_is_renamed(peer_imatrix, dense_model, alias):
    matrix = load(peer_imatrix(dense_model))
    matrix.entries[alias] = matrix.entries.pop(Q)
    mended = fix(matrix, dense_model)
    assert changed(mended) == {(Q, "renamed")}
    assert np.array_equal(mended.imatrix[Q].squares, matrix[alias].squares)


def test_an_entry_collected_in_pieces_becomes_their_mean(peer_imatrix, dense_model):
    matrix = load(peer_imatrix(dense_model))
    matrix.entries[Q] = Entry([[10.0] * 256 + [30.0] * 256], None, [5])
    assert fix(matrix, dense_model).imatrix[Q].importance.tolist() == [[4.0] * 256]


def test_heads_summed_together_serve_each_head(peer_imatrix, mla_model):
    matrix, row = load(peer_imatrix(mla_model)), np.arange(1.0, 257)
    matrix.entries[HEADS] = Entry([2 * row], None, [2])
    assert np.array_equal(fix(matrix, mla_model).imatrix[HEADS].importance, [row] * models.HEADS)


def test_llama_imatrix_files_that_fail_in_the_zoo_are_mended(
    zoo, peer_imatrix, peer_accepts, tmp_path
):
    model, output = zoo["deepseek4-moe"], tmp_path / "mended.gguf"
    source = peer_imatrix(model, "--chunks", 2)
    assert not peer_accepts(source, model, "Q2_K_S")
    fix(source, model, output)
    assert peer_accepts(output, model, "Q2_K_S")


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_an_unseen_expert_gets_the_others_mean_marked_as_a_guess(
    peer_imatrix, moe_model, tmp_path, suffix
):
    matrix, source = load(peer_imatrix(moe_model)), tmp_path / f"unseen.{suffix}"
    expected = np.delete(matrix[UP].importance, 3, axis=0).mean(axis=0)
    matrix[UP].counts[3] = matrix[UP].squares[3] = 0
    matrix.save(source)
    assert changed(fix(source, moe_model, tmp_path / "mended.gguf")) == {(UP, "guessed")}
    entry = load(tmp_path / "mended.gguf")[UP]
    assert entry.guessed == [3]
    np.testing.assert_allclose(entry.importance[3], expected, rtol=1e-5)


def test_experts_with_nothing_in_common_give_a_flat_guess():
    siblings = np.random.default_rng(0).lognormal(size=(31, 512))
    np.testing.assert_allclose(guess_from(siblings), np.full(512, siblings.mean()))


def test_a_bad_value_is_replaced_from_its_own_matrix(peer_imatrix, dense_model):
    matrix = load(peer_imatrix(dense_model))
    sound = [4.0] + [6.0] * 250 + [18.0]
    matrix.entries[Q] = Entry([[np.nan, -2, 0, np.inf, *sound]], None, [2])
    [values] = fix(matrix, dense_model).imatrix[Q].importance.tolist()
    assert values == [3, 3, 2, 9, 2] + [3] * 250 + [9]


_DAMAGE = st.tuples(
    st.sampled_from([Q.replace("_q", "_q_a"), UP, HEADS]),
    st.sampled_from([np.s_[:], np.s_[0], np.s_[-1], np.s_[-1, :3], np.s_[0, :256]]),
    st.sampled_from([0.0, -1.0, np.nan, np.inf, -np.inf]),
)


@settings(max_examples=40)
@given(st.lists(_DAMAGE, min_size=1, max_size=4))
def test_no_bad_value_survives_and_mending_twice_changes_nothing(peer_imatrix, mla_model, damage):
    matrix = load(peer_imatrix(mla_model))
    for name, where, value in damage:
        matrix[name].squares[where] = value
    once = fix(matrix, mla_model).imatrix
    assert {problem.kind for problem in suspects.find(once)} <= {"guessed"}
    assert fix(once, mla_model).changes == []


def test_another_models_file_is_not_mended(peer_imatrix, dense_model, smollm2, tmp_path):
    with pytest.raises(MismatchError, match="wrong size"):
        fix(peer_imatrix(dense_model), smollm2, tmp_path / "mended.gguf")
    assert not list(tmp_path.iterdir())


def test_the_copy_replaces_no_input(peer_imatrix, dense_model):
    for output in (peer_imatrix(dense_model), dense_model):
        with pytest.raises(OutputError, match="also an input"):
            fix(peer_imatrix(dense_model), dense_model, output)


@pytest.mark.parametrize("unseen", [None, 5])
def test_experts_under_the_names_of_2024_are_stacked(
    peer_imatrix, peer_accepts, moe_model, tmp_path, unseen
):
    modern, entries = load(peer_imatrix(moe_model)), []
    for name, entry in modern.items():
        for expert, row in enumerate(entry.importance):
            if expert != unseen:  # A .dat file holds the importances times the calls.
                entries.append((name.replace("_exps", f".{expert}"), 2, 2 * row))
    old = written(tmp_path / "old.dat", dat_bytes(entries))
    mended = fix(old, moe_model, tmp_path / "out.gguf")
    assert mended.imatrix.keys() == modern.keys()
    assert "filled" not in {change.kind for change in mended.changes}
    for name, entry in modern.items():
        seen = [expert for expert in range(entry.matrices) if expert != unseen]
        found = load(tmp_path / "out.gguf")[name].importance
        np.testing.assert_allclose(found[seen], entry.importance[seen], rtol=1e-6)
    assert mended.imatrix[UP].guessed == ([] if unseen is None else [unseen])
    assert peer_accepts(tmp_path / "out.gguf", moe_model, "Q2_K_S")
