"""How much quantized models differ from their base, on a text."""

import itertools
import logging
import math
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from imatrix.calibration.model import chunk_size
from imatrix.corpus.chunks import Corpus
from imatrix.corpus.tokenizer import Tokenizer
from imatrix.corpus.windows import Tokens
from imatrix.errors import MismatchError, OptionError, OutputError, TextError, doing
from imatrix.evaluation.scores import Evaluation, ModelStats, differences
from imatrix.formats import provenance
from imatrix.formats.model import ModelHeader, read_model
from imatrix.formats.writing import claiming, replacing, scratch_folder
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import EvaluateKeywords
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.progress import Progress
from imatrix.workers.machine import Machine
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.evaluation.worker import Scorer

log = logging.getLogger(__name__)

SCRATCH_BYTES = 4 << 30
_LANES = 2  # Chunks side by side: the fewer threads share a graph, the less they wait.


class PageError(OutputError):
    """The page could not be written in the end. The figures are in `evaluation`."""

    evaluation: Evaluation


@documented("evaluate")
def evaluate(
    base: FilePath,
    *models: FilePath,
    files: FilePath | Sequence[FilePath] = (),
    texts: Iterable[Any] | None = None,
    html: FilePath | None = None,
    scratch_dir: FilePath | None = None,
    scratch_bytes: int | None = None,
    **options: Unpack[EvaluateKeywords],
) -> Evaluation:
    """Compares each of `models` with `base`, over the second half of each chunk of the text.

    The base's predictions wait in a scratch file; a text that would overfill it is taken in rounds.
    If `html` fails in the end, the OutputError has the result as its `evaluation`.
    """
    started = time.monotonic()
    named, paths = as_paths(base, *models), as_paths(files)
    asked = RunOptions.of(accepted(options, "evaluate"))
    if len(named) < 2:
        raise OptionError("There is nothing to compare; name a quantized model after the base.")
    if not paths and texts is None:
        raise OptionError("There is no text; give one that took no part in calibrating.")
    corpus = Corpus(paths, texts, asked.text)
    headers = [read_model(model, asked.progress) for model in named]
    size = chunk_size(headers[0], asked.ctx_size, scoring=True)
    inputs = [*corpus.paths, *(path for header in headers for path in header.paths)]
    with nullcontext() if html is None else claiming(html, inputs):
        stats = _measure(headers, corpus, asked, size, _scratch(scratch_dir), scratch_bytes)
        scores = [
            each.score(os.fspath(name), sum(path.stat().st_size for path in header.paths))
            for name, header, each in zip(named, headers, stats, strict=True)
        ]
        for score in scores:
            if math.isnan(score.kld):
                log.warning("%s predicts NaN or infinity, so it has no figures.", score.path)
        result = Evaluation(
            base=scores[0],
            models=scores[1:],
            differences=differences(scores[1:], stats[1:]),
            chunks=len(stats[0]),
            chunk_size=size,
            tokens=len(stats[0]) * _scored(size),
            seconds=time.monotonic() - started,
        )
        if html is not None:
            _write_page(result, html)
    return result


def _scored(size: int) -> int:
    return size - size // 2 - 1


def _measure(
    headers: Sequence[ModelHeader],
    corpus: Corpus,
    options: RunOptions,
    size: int,
    folder: Path,
    scratch_bytes: int | None,
) -> list[ModelStats]:
    base, threads = headers[0].paths[0], options.threads or Machine.here().cores
    first, chunks = options.from_chunk, options.chunks
    stats = [ModelStats() for _ in headers]
    scorer: Remote[Scorer] = Remote("imatrix.evaluation.worker:Scorer", options.launch)
    with scorer:
        with doing(f"opening {base}"):
            facts = scorer.call(lambda it: it.open(base, options.engine, size, threads, folder))
        tokenizer = Tokenizer(lambda *words: scorer.call(lambda it: it.tokenize(*words)), **facts)
        for header in headers[1:]:
            _vet(scorer, header, headers[0], corpus)
        per_round = _round_size(
            folder, 2 * _scored(size) * tokenizer.size, scratch_bytes, headers[0]
        )
        stream = itertools.islice(corpus.chunks(tokenizer, size), first, chunks and first + chunks)
        with Progress(options.progress, "Evaluating") as bar:
            while batch := list(itertools.islice(stream, per_round)):
                done, left = len(stats[0]) + len(batch), (corpus.estimate_chunks() or 0) - first
                expected = max(done, min(left, chunks or math.inf))
                bar.total = (expected if len(batch) == per_round else done) * size * len(headers)
                for index, header in enumerate(headers):
                    bar.show(f"model {index} of {len(headers) - 1}" if index else "base")
                    _run(scorer, header.paths[0], not index, batch, stats[index], bar)
    if not (count := len(stats[0])):
        raise TextError(f"The text ends before chunk {first + 1}; lower --from-chunk.")
    if chunks and count < chunks:
        log.info("The text holds only %d of the %d chunks asked for.", count, chunks)
    return stats


def _run(
    scorer: "Remote[Scorer]",
    path: Path,
    is_base: bool,
    batch: Sequence[Tokens],
    stats: ModelStats,
    bar: Progress,
) -> None:
    """Runs one model on a round's chunks."""

    def score(chunks: Sequence[Tokens]) -> None:
        for scored in scorer.call(lambda it: (it.record if is_base else it.compare)(chunks)):
            stats.add(scored)
            bar.advance(len(chunks[0]))

    with doing(f"loading {path}"):
        lanes, notes = scorer.call(lambda it: it.load(path, min(_LANES, len(batch))))
    for note in notes:
        log.info("%s: %s", path.name, note)
    with doing(f"running {path}"):
        for start in range(0, len(batch), lanes):
            score(batch[start : start + lanes])


def _write_page(result: Evaluation, html: FilePath) -> None:
    from imatrix.analysis.page import evaluation_page  # Plotly is slow to import.

    try:
        with replacing(html) as temporary:
            temporary.write_text(evaluation_page(asdict(result)["models"]), encoding="utf-8")
    except OutputError as cause:
        error = PageError(cause)
        error.evaluation = result
        raise error from cause


def _vet(scorer: "Remote[Scorer]", model: ModelHeader, base: ModelHeader, corpus: Corpus) -> None:
    path = model.paths[0]
    with doing(f"opening {path}"):
        comparable = scorer.call(lambda it: it.shares_vocabulary(path))
    if not comparable:
        raise MismatchError(
            f"{path} has another vocabulary than {base.paths[0]}, so their predictions cannot be "
            "compared; give the model that it was quantized from as the base."
        )
    if seen := provenance.calibrated_on(model, corpus.names, corpus.records()):
        log.warning(
            "%s records %s as its calibration text, which flatters it; evaluate on another text.",
            path,
            seen[0],
        )


def _scratch(given: FilePath | None) -> Path:
    if given is None:
        return scratch_folder()
    if not (Path(given).is_dir() and os.access(given, os.W_OK)):
        raise OutputError(f"{given} is no folder to write in; choose another --scratch-dir.")
    return Path(given)


def _round_size(folder: Path, chunk_bytes: int, limit: int | None, base: ModelHeader) -> int:
    """Chunks in a round. Each round loads every model again, so a large base gets long ones."""
    free = shutil.disk_usage(folder).free
    if free < chunk_bytes:
        raise OutputError(
            f"{folder} lacks the {chunk_bytes / 1e6:,.0f} MB that one chunk's predictions take; "
            "make room or choose another --scratch-dir."
        )
    limit = max(SCRATCH_BYTES, base.nbytes) if limit is None else limit
    return max(1, min(limit, free // 2) // chunk_bytes)
