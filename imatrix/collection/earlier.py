"""Sums that a run starts from: those of --in-file, or of its own output if that is to grow."""

import itertools
import logging
import math
from collections.abc import Iterator

from imatrix.calibration import migrations
from imatrix.calibration.checkpoint import Checkpoint
from imatrix.calibration.identity import Identity
from imatrix.calibration.model import ModelSpec
from imatrix.calibration.stats import Chunk, ChunkStats
from imatrix.collection.result import tokens
from imatrix.errors import FormatError, MismatchError, OptionError
from imatrix.formats.imatrices import ImatrixSource, load
from imatrix.formats.merging import merge, model_difference
from imatrix.formats.writing import is_same_file
from imatrix.matrix import Imatrix
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath

log = logging.getLogger(__name__)


def adds_to_own_output(options: RunOptions) -> bool:
    output = options.output
    return output is not None and any(is_same_file(path, output) for path in options.in_file)


def refuse_counting_twice(checkpoint: Checkpoint, options: RunOptions) -> None:
    """Version 1 wrote unfinished sums over an --in-file, whose own are then in the checkpoint."""
    header = checkpoint.header
    overwritten = migrations.EARLIER_1 in header.get("sizes", ()) and True in header[
        "identity"
    ].get("--in-file", ())
    if overwritten and adds_to_own_output(options) and not options.resume:
        raise OptionError(
            f"{options.output} already holds chunks of this unfinished run, which would count "
            "twice; add --resume."
        )


def in_files(options: RunOptions, model: ModelSpec) -> Imatrix:
    """Their sum. Whatever adding the result to it would refuse at the end is refused now."""
    sources: list[ImatrixSource] = []
    count = 0
    for path in options.in_file:
        matrix = load(path, chunk_size=model.size)
        count += tokens(matrix)
        # A checkpoint beside a .dat file marks it as unfinished, but not this run's own.
        own = matrix.format == "dat" and is_same_file(path, options.output or "")
        sources.append(matrix if own and matrix.metadata.pop("unfinished", None) else path)
    total = merge(sources, union=True, chunk_size=model.size)
    total.metadata["run"] = {"tokens": count}
    for name in total.keys() & model.tensors.keys():
        if total[name].squares.size != model.tensors[name].matrices * model.tensors[name].shape[0]:
            raise MismatchError(
                f"--in-file does not match {model.paths[0]}: {name} has another size."
            )
    ours, theirs = model.header.identity(), total.metadata.get("model", {})
    if difference := model_difference(theirs, ours, ["architecture"]):
        raise MismatchError(f"--in-file does not match {model.paths[0]}: {difference}.")
    if difference := model_difference(theirs, ours):
        log.warning("--in-file may not belong with %s: %s.", model.paths[0], difference)
    if total.chunk_size not in (0, model.size):
        log.warning(
            "--in-file has chunks of %d tokens, and the result counts this run's as such too.",
            total.chunk_size,
        )
    return total


def own_output(output: FilePath, identity: Identity) -> Imatrix | None:
    """The output, if this very run made it, though perhaps from less text or another."""
    try:
        found = load(output)
    except FormatError:
        return None
    return found if identity.has_digest(found.metadata.get("run", {}).get("identity")) else None


def progress_of(output: Imatrix, size: int) -> ChunkStats:
    """What is needed to go on after the chunks in a run's `output`, without their sums."""
    run = output.metadata["run"]
    stats = ChunkStats(left_out=dict(run["left_out"]), taken=run["taken"], digest=run["digest"])
    if run["perplexity"]:
        stats.scored = stats.good * (size - size // 2 - 1)
        stats.loss = stats.scored * math.log(run["perplexity"])
    return stats


def skip(chunks: Iterator[Chunk], stats: ChunkStats) -> bool:
    """Takes as many chunks as `stats` holds off `chunks`. Tells whether they were the same."""
    digest = ""
    for chunk in itertools.islice(chunks, stats.taken):
        digest = chunk.digest
    return digest == stats.digest
