"""The columns of an evaluation's table, the same in a terminal, in Markdown and on the page."""

import math
from collections.abc import Callable
from typing import NamedTuple

from imatrix.evaluation.scores import Score
from imatrix.report.text import MISSING as MISSING, decimal
from imatrix.units import byte_size


class Column(NamedTuple):
    header: str
    key: str
    spell: Callable[[float], str]
    width: int
    """What its cells usually need."""
    rank: int = 0
    """Where room is short, the columns with the highest go first."""
    error: str | None = None
    comparing: bool = True
    """Whether it says how a model differs from the base, and so is empty for the base."""

    def cell(self, score: Score, is_base: bool = False) -> str:
        value = getattr(score, self.key)
        if value is None or math.isnan(value) or (is_base and self.comparing):
            return MISSING
        if self.key == "bytes" and (not value or score.source is not None):
            return MISSING
        error = getattr(score, self.error) if self.error else None
        return with_error(self.spell(value), error or None)


def with_error(value: str, error: float | None) -> str:
    return value if error is None else f"{value} ± {plain(error, 2)}"


def plain(value: float, digits: int = 4) -> str:
    """A plain decimal, unless that would be a long row of zeros."""
    return decimal(round(value, 9) + 0.0, digits) if abs(value) < 1e9 else f"{value:.{digits}g}"


_SIZE = Column("Size", "bytes", byte_size, 9, comparing=False)
_PREDICTING = (
    _SIZE,
    Column("KL divergence", "kld", plain, 20, error="kld_error"),
    Column("Median", "kld_median", lambda value: plain(value, 3), 8, 3),
    Column("99%", "kld_p99", lambda value: plain(value, 3), 7, 7),
    Column("99.9%", "kld_p999", lambda value: plain(value, 3), 7, 2),
    Column("Largest", "kld_max", lambda value: plain(value, 3), 7, 5),
    Column("Same top", "same_top", "{:.1%}".format, 8),
    Column("Mean Δp", "delta_p", "{:+.3%}".format, 8, 6),
    Column("RMS Δp", "delta_p_rms", "{:.3%}".format, 7, 4),
    Column("Perplexity", "perplexity", lambda v: plain(v, 5), 14, 0, "perplexity_error", False),
    Column("Ratio", "perplexity_ratio", lambda v: f"{v:.4f}" if v < 1e3 else plain(v), 7, 1),
)
_EMBEDDING = (
    _SIZE,
    Column("Cosine", "cosine", "{:.6f}".format, 20, error="cosine_error"),
    Column("Lowest", "cosine_min", "{:.6f}".format, 9, 2),
    Column("Same nearest", "same_top", "{:.1%}".format, 12, 1),
    Column("Same neighbours", "same_neighbours", "{:.1%}".format, 15),
    Column("Rank correlation", "rank_correlation", "{:.5f}".format, 16, 3),
)


def columns(embeddings: bool, comparing: bool) -> list[Column]:
    """Without `comparing`, those for a model alone."""
    every = _EMBEDDING if embeddings else _PREDICTING
    return [column for column in every if comparing or not column.comparing]


ANSWER_HEADERS = "Follows for", "Agreement", "Same calls", "Loops", "Unended", "Verdict"


def answer_cells(score: Score) -> list[str]:
    """Under `ANSWER_HEADERS`."""
    found = score.answers
    if not found:
        return [MISSING] * (len(ANSWER_HEADERS) - 1) + ["broken" if score.broken else MISSING]
    return [
        f"{found.followed:.1f} tokens",
        f"{found.agreement:.1%}",
        f"{found.same_calls} of {found.calls}" if found.calls else MISSING,
        str(found.loops),
        str(found.unended),
        "broken" if score.broken else "passed",
    ]


def parts(score: Score) -> list[Score]:
    """The rows that go under a model's own: one for each source, if there are several."""
    return score.sources if len(score.sources) > 1 else []
