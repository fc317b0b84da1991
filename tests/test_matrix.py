import pickle

import numpy as np
import pytest
from hypothesis import given, strategies as st

from imatrix.errors import MismatchError
from imatrix.matrix import Entry, Imatrix, Place, in_model_order
from tests.support.imatrices import EXPERTS, HEADS, K, Q, entry, full, plain


def test_importance_is_the_mean_or_else_the_guess_or_one():
    squares, counts = [[6, 9], [0, 0]], [3, 0]
    assert Entry(squares, None, counts).importance.tolist() == [[2, 3], [1, 1]]
    guessed = Entry(squares, None, counts, guess=[[7, 7], [4, 5]])
    assert guessed.importance.tolist() == [[2, 3], [4, 5]]


@pytest.mark.parametrize(
    "arrays", [([1, 2], None, [1]), ([[1, 2]], None, [1, 1]), ([[1, 2]], [[1]], [1])]
)
def test_an_entry_of_inconsistent_shapes_is_refused(arrays):
    with pytest.raises(MismatchError, match="matrices, columns"):
        Entry(*arrays)


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 9))), min_size=1))
def test_adding_parts_equals_summing_all_rows(parts):
    def summed(rows):
        result = Entry(np.zeros((3, 1)), np.zeros((3, 1)), np.zeros(3))
        for expert, x in rows:
            result.squares[expert] += x * x
            result.sums[expert] += x
            result.counts[expert] += 1
        return result

    total = Imatrix()
    for part in parts:
        total.add(Imatrix({EXPERTS: summed(part)}, chunk_count=1))
    whole = summed([row for part in parts for row in part])
    assert total.chunk_count == len(parts)
    for field in ("squares", "sums", "counts"):
        assert getattr(total[EXPERTS], field).tolist() == getattr(whole, field).tolist()


def test_adding_neither_changes_nor_aliases_the_other():
    total, other = Imatrix(), full()
    total.add(other)
    total.add(other)
    assert total[Q].counts.tolist() == [256]
    assert other[Q].counts.tolist() == [128]
    assert other[Q].sums.tolist() == [[64, -128, 0]]


def test_a_refused_addition_changes_nothing():
    total = plain(K, Q)
    with pytest.raises(MismatchError, match=r"attn_q.weight has 2 columns .* 3 columns"):
        total.add(Imatrix({K: entry([1, 1], 5), Q: entry([1, 1, 1], 5)}))
    assert total[K].counts.tolist() == [10]


@pytest.mark.parametrize("order", [1, -1])
def test_one_count_adds_to_a_count_per_head(order):
    parts = [entry([1, 2, 3, 4], 10), entry([[3, 4], [5, 6]], [10, 10], per_head=True)]
    total = Imatrix()
    for part in parts[::order]:
        total.add(Imatrix({HEADS: part}))
    assert total[HEADS].importance.tolist() == [[2, 3], [4, 5]]
    assert total[HEADS].counts.tolist() == [20, 20]
    assert total[HEADS].per_head


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("count_without_sums", "expected"), [(5, None), (0, [[10, 20]])])
def test_sums_of_x_are_kept_only_if_they_cover_every_row(order, count_without_sums, expected):
    total = Imatrix()
    for part in [entry([1, 4], 10, mean_x=[1, 2]), entry([1, 1], count_without_sums)][::order]:
        total.add(Imatrix({Q: part}))
    assert (None if total[Q].sums is None else total[Q].sums.tolist()) == expected


def test_a_measurement_replaces_a_guess():
    total = full()
    total.add(Imatrix({EXPERTS: entry([[0, 0], [9, 9], [0, 0]], [0, 2, 0])}))
    assert total[EXPERTS].importance[1].tolist() == [9, 9]
    assert total[EXPERTS].guessed == []


def test_copies_and_pickles_are_whole_and_apart():
    original = full()
    for twin in (original.copy(), pickle.loads(pickle.dumps(original))):
        twin[Q].squares += 1
        twin.metadata["settings"].clear()
        assert twin[HEADS].per_head and twin.neutral == {"cls.weight"}
    assert original[Q].importance.tolist() == [[1, 2, 4]]
    assert original.metadata["settings"] == {"matmul": "ggml"}


def test_names_sort_by_layer_number():
    names = ["blk.2.b.weight", "blk.10.a.weight", "enc.blk.0.a.weight", "cls.weight"]
    assert in_model_order(sorted(names)) == names
    assert Place.of("enc.blk.3.attn_q.weight") == ("enc.", 3, "attn_q")
