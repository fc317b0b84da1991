import numpy as np
import pytest

from imatrix.analysis.suspects import find
from imatrix.matrix import Imatrix
from tests.support.imatrices import Q, entry, plain

TWO = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("suspect", "kind", "severity", "words"),
    [
        (entry([1, np.nan, -np.inf], 99), "non-finite", "error", "2 of 3 values are NaN"),
        (entry([1, -1], 99), "negative", "warning", "1 of 2 values are negative"),
        (entry([1, 0], 99), "zeros", "warning", "1 of 2 values are zero"),
        (entry([0, 0], 99), "zeros", "warning", "all values are zero"),
        (entry([[1, 2], [0, 0]], [99, 99]), "zeros", "warning", "experts (1) is all zero"),
        (entry([1, 2], 0), "no-data", "warning", "every importance is 1"),
        (entry(TWO, [0, 99]), "unseen-experts", "warning", "1 of 2 experts (0) is never seen"),
        (entry(TWO, [3, 63]), "rare-experts", "warning", "2 of 2 experts (0, 1) are seen under"),
        (entry(TWO, [99, 0], guess=TWO), "guessed", "warning", "experts (1) is guessed"),
    ],
)
def test_suspect_data_is_named(suspect, kind, severity, words):
    (problem,) = find(Imatrix({Q: suspect}))
    assert (problem.tensor, problem.kind, problem.severity) == (Q, kind, severity)
    assert words in problem.message


def test_sound_data_raises_no_suspicion():
    assert (
        find(Imatrix({Q: entry(TWO, [64, 64]), "heads": entry(TWO, [2, 2], per_head=True)})) == []
    )


def test_a_neutral_entry_is_only_a_note():
    (problem,) = find(Imatrix({Q: entry([0], 0)}, metadata={"neutral": [Q]}))
    assert (problem.kind, problem.severity) == ("neutral", "note")


def test_keys_that_would_stop_the_quantizer_are_errors():
    matrix = plain(Q)
    matrix.flaws = ["imatrix.datasets is missing"]
    (problem,) = find(matrix)
    assert (problem.tensor, problem.kind, problem.severity) == (None, "metadata", "error")
