import math

import numpy as np

from imatrix.matrix import Imatrix
from imatrix.tools.compare import compare, distance
from tests.support.imatrices import EXPERTS, HEADS, K, Q, entry


def test_distance_is_relative_to_the_second_and_blind_to_counts():
    assert distance(entry([2, 2], 5), entry([1, 7], 900)) == 6 / 8
    assert distance(entry([1, 2, 3, 4], 5), entry([[1, 2], [3, 4]], [1, 9])) == 0


def test_zeros_are_near_only_to_zeros():
    assert distance(entry([0], 1), entry([0], 1)) == 0
    assert distance(entry([1], 1), entry([0], 1)) == math.inf


def test_a_comparison_says_how_far_and_where():
    same = {K: entry([1], 1)}
    first = {Q: entry([11], 1), EXPERTS: entry([90, 100, 1, 3], 1), "a": entry([1], 1)}
    second = {Q: entry([10], 1), EXPERTS: entry([[100, 98], [1, 1]], [1, 1]), "b": entry([1], 1)}
    result = compare(Imatrix(first | same), Imatrix(second | same))
    assert (result.max_distance, result.median_distance) == (0.1, 14 / 200)
    assert (result.only_in_first, result.only_in_second) == (["a"], ["b"])
    assert [difference.name for difference in result.entries] == [Q, EXPERTS, K]
    assert (result.entries[1].worst_matrix, result.entries[1].worst_column) == (1, 1)


def test_entries_that_cannot_be_compared_leave_the_largest_distance_undefined():
    first = Imatrix({Q: entry([1, 2], 1), K: entry([np.nan], 1), HEADS: entry([1], 1)})
    result = compare(first, Imatrix(dict.fromkeys(first, entry([1], 1))))
    notes = {difference.name: difference.note for difference in result.entries}
    assert notes == {K: "values that are not finite", Q: "2 columns against 1 column", HEADS: None}
    assert math.isnan(result.max_distance) and result.median_distance == 0
