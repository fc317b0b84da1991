from imatrix.analysis.coverage import RARE_ROWS, coverage
from imatrix.matrix import Imatrix
from tests.support.imatrices import EXPERTS, HEADS, Q, entry


def experts(*counts):
    return entry([[1]] * len(counts), counts)


def test_an_expert_counts_once_however_many_tensors_it_has():
    entries = {
        EXPERTS: experts(0, RARE_ROWS - 1, RARE_ROWS),
        "blk.0.ffn_down_exps.weight": experts(0, RARE_ROWS - 1, RARE_ROWS),
        "blk.1.ffn_down_exps.weight": experts(500, 500, 500),
    }
    result = coverage(Imatrix(entries))
    assert (result.experts, result.unseen, result.rare, result.covered) == (6, 1, 1, False)
    assert result.summary() == "5/6 experts seen, 1 rarely"


def test_experts_seen_often_enough_are_covered():
    assert coverage(Imatrix({EXPERTS: experts(RARE_ROWS, 900)})).covered


def test_heads_and_neutral_entries_are_no_experts_to_cover():
    entries = {Q: experts(1), HEADS: entry([[1], [1]], [1, 1], per_head=True)}
    matrix = Imatrix(entries | {EXPERTS: experts(0, 0)}, metadata={"neutral": [EXPERTS]})
    assert coverage(matrix) is None
