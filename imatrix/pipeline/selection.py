"""Which chunks of a text a run takes: --from-chunk applies first, then --chunks, then --shard."""

import itertools
from collections.abc import Container, Iterator

from imatrix.errors import TextError
from imatrix.formats.provenance import SourceRecord
from imatrix.options.run import RunOptions
from imatrix.pipeline.session import ModelRunner
from imatrix.pipeline.stats import Chunk, numbered
from imatrix.text.chunks import Corpus


def select(corpus: Corpus, runner: ModelRunner) -> Iterator[Chunk]:
    """Reads the first at once, so that a text that is too short is refused before loading."""
    options = runner.options
    index, count = options.shard or (1, 1)
    start = options.from_chunk + index - 1
    stop = options.chunks and options.from_chunk + options.chunks
    text = corpus.chunks(runner.tokenizer, runner.model.size, framed=runner.survey.encoder)
    chunks = numbered(itertools.islice(enumerate(text), start, stop, count))
    if (first := next(chunks, None)) is None:
        culprit = "--shard and --from-chunk leave" if options.shard else "--from-chunk leaves"
        raise TextError(
            f"{culprit} none of the {corpus.estimate_chunks()} chunks of "
            f"{', '.join(corpus.names)}; lower that, or give more text."
        )

    def then_losses() -> Iterator[Chunk]:
        yield first
        yield from chunks
        corpus.tell_losses()

    return then_losses()


def sources_used(
    corpus: Corpus, options: RunOptions, taken: int, left_out: Container[int]
) -> list[SourceRecord]:
    """Those that gave any of the run's first `taken` chunks, but for the numbers in `left_out`."""
    index, count = options.shard or (1, 1)
    numbers = itertools.islice(itertools.count(options.from_chunk + index - 1, count), taken)
    return corpus.records(number for number in numbers if number not in left_out)


def how_many(options: RunOptions, available: int | None = None) -> int | None:
    """Of a text with so many chunks. None if neither that nor --chunks is known."""
    bounds = (options.chunks, available and max(available - options.from_chunk, 1))
    index, count = options.shard or (1, 1)
    total = min(filter(None, bounds), default=None)
    return total and len(range(index - 1, total, count))
