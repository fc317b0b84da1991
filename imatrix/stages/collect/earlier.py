"""Sums that a run starts from: those of --in-file, or of its own output if that is to grow."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from imatrix.errors import FormatError, MismatchError, OptionError
from imatrix.formats import hub
from imatrix.formats.imatrices import ImatrixSource, format_of, load
from imatrix.formats.merge import merge, model_difference
from imatrix.matrix import Imatrix
from imatrix.options.collect import CollectOptions
from imatrix.options.values import FilePath
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.stages.collect.result import tokens
from imatrix.store import digests, migrations
from imatrix.store.keys import Key
from imatrix.store.outputs import is_same_file

log = logging.getLogger(__name__)


def adds_to_own_output(options: CollectOptions) -> bool:
    output = options.output
    return output is not None and any(is_same_file(path, output) for path in options.in_file)


def refuse_counting_twice(options: CollectOptions, names: Sequence[str]) -> None:
    """For a run without a checkpoint, which may be finished already. `names` are its texts'."""
    if options.output is None or options.resume is False or not adds_to_own_output(options):
        return
    if format_of(options.output, options.output_format) != "dat":
        return
    held = ", ".join(load(options.output).datasets).split(", ")
    if options.resume or (not options.from_chunk and set(held).intersection(names)):
        raise OptionError(
            f"{options.output} is a .dat file, which cannot tell whether it has these chunks "
            "already, so they might count twice; write the sum to another file, or add them "
            "anyway with --no-resume."
        )


def digests_of(options: CollectOptions) -> list[str | bool]:
    """The output changes in the end, so of an --in-file that it replaces only that fact counts."""
    output = options.output is not None and Path(options.output).resolve()
    paths = [hub.resolve(path, error=FormatError).resolve() for path in options.in_file]
    return [path == output or digests.of_openings([path]) for path in paths]


def in_files(options: CollectOptions, model: ModelSpec) -> Imatrix:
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
    ours = model.header.identity()
    theirs = total.metadata.get("model", {})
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


def own_output(output: FilePath, key: Key, model: ModelSpec) -> Imatrix | None:
    """The output, if this very run made it, though perhaps from less text or another."""
    try:
        found = load(output)
    except FormatError:
        return None
    mark = found.metadata.get("run", {}).get("identity")
    return found if migrations.is_run(mark, key, model.headers) else None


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
    return stats.digest in ("", digest)
