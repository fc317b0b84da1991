"""How far two imatrices of one model are from each other."""

import imatrix

# The most that a device's sums may differ from the host's in the same run, and from a CPU's run.
FROM_HOST = 1e-4
FROM_CPU = 3e-2


def largest_distance(ours: imatrix.Imatrix, theirs: imatrix.Imatrix) -> float:
    """NaN if any entry cannot be compared."""
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    return imatrix.compare(ours, theirs).max_distance


def pooled_distance(ours: imatrix.Entry, theirs: imatrix.Entry) -> float:
    """Over all experts together, since rounding sends a few tokens to other ones."""
    first = ours.squares.sum(axis=0)
    second = theirs.squares.sum(axis=0)
    return float(abs(first - second).sum() / (second.sum() or 1))
