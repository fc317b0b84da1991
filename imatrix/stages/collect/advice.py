"""What the user should know about a result, while it grows and at the end."""

import logging

from imatrix.analysis.coverage import coverage
from imatrix.formats.model import EMBEDDINGS, OUTPUT
from imatrix.matrix import Imatrix
from imatrix.options.collect import CollectOptions
from imatrix.pipeline.stats import ChunkStats
from imatrix.stages.collect import convergence

log = logging.getLogger(__name__)


def status(total: ChunkStats) -> str:
    parts = []
    if (error := convergence.error(total)) is not None:
        parts.append(f"error {error:.1%}")
    if experts := coverage(total.matrix):
        parts.append(experts.summary())
    return ", ".join(parts)


def warn(result: Imatrix, total: ChunkStats, options: CollectOptions) -> None:
    run = result.metadata["run"]
    blind = [name for name, e in total.matrix.items() if e.counts.any() and not e.squares.any()]
    if blind:
        log.warning(
            "Every activation was zero at the input of %s%s; the model or the engine's backend "
            "is faulty.",
            blind[0],
            f" and {len(blind) - 1} more" if len(blind) > 1 else "",
        )
    experts = coverage(result)
    if experts and not experts.covered:
        log.warning("Coverage is thin (%s); add more text, or more varied.", experts.summary())
    error = run["error"]
    tolerance = options.until_converged
    if tolerance and error and error > tolerance:
        more = convergence.chunks_needed(total.good, error, tolerance) - total.good
        log.warning(
            "%s at an error of %.1f%%; reaching %.2g%% takes about %d more chunks (%s tokens).",
            "--chunks stopped the run" if run["stopped"] == "limit" else "The text ended",
            100 * error,
            100 * tolerance,
            more,
            f"{more * result.metadata['settings']['ctx_size']:,}",
        )
    if options.ppl and run["perplexity"] is None:
        log.warning("--ppl has no result, since the output head gives NaN or infinity.")
    if options.process_output and result.keys().isdisjoint((OUTPUT, *EMBEDDINGS)):
        log.warning("--process-output has no effect, since the model runs no output head.")
