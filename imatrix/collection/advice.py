"""What the user should know about a result, while it grows and at the end."""

import logging

from imatrix.analysis.coverage import coverage
from imatrix.collection import convergence
from imatrix.collection.tally import Tally

log = logging.getLogger(__name__)


def status(tally: Tally) -> str:
    error, experts = convergence.error(tally), coverage(tally.matrix)
    parts = [error is not None and f"error {error:.1%}", experts and experts.summary()]
    return ", ".join(part for part in parts if isinstance(part, str))


def warn(tally: Tally, tolerance: float | None, size: int) -> None:
    blind = [name for name, e in tally.matrix.items() if e.counts.any() and not e.squares.any()]
    if blind:
        log.warning(
            "Every activation was zero at the input of %s%s; the model or the engine's backend "
            "is faulty.",
            *(blind[0], f" and {len(blind) - 1} more" if blind[1:] else ""),
        )
    experts = coverage(tally.matrix)
    if experts and not experts.covered:
        log.warning("Coverage is thin (%s); add more text, or more varied.", experts.summary())
    error, done = convergence.error(tally), tally.matrix.chunk_count
    if tolerance and error and error > tolerance:
        more = convergence.chunks_needed(done, error, tolerance) - done
        log.warning(
            "The text ended at an error of %.1f%%; reaching %.2g%% takes about %d more chunks "
            "(%s tokens).",
            *(100 * error, 100 * tolerance, more, f"{more * size:,}"),
        )
