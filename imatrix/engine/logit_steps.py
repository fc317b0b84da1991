"""The steps in which a chunk's logits are computed, so that few of them are held at a time."""

import itertools

#: Tokens that llama-perplexity computes at a time, unless -ub says otherwise.
BATCH = 512
_MOST_BYTES = 128 << 20  # The engine holds them twice: in its graph, and as its output.
_FEWEST_ROWS = 16


def most_rows(vocabulary: int) -> int:
    """A power of two, so that the engine groups the rows as it does in a whole batch."""
    rows = BATCH
    while rows > _FEWEST_ROWS and 4 * rows * vocabulary > _MOST_BYTES:
        rows //= 2
    return rows


def batches(size: int, first: int, rows: int, batch: int = BATCH) -> list[range]:
    """llama-perplexity's batches, cut further so that none has more than `rows` from `first` on."""
    cuts = {0, size, *range(batch, size, batch)}
    if size - first > rows:
        cuts.update(cut for cut in range(rows, size, rows) if cut > first)
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]


def outputs(size: int, first: int, rows: int) -> list[range]:
    """Ranges of one length that cover the tokens from `first` on. The last may overlap."""
    rows = min(rows, size - first)
    starts = [*range(first, size - rows, rows), size - rows]
    return [range(start, start + rows) for start in starts]
