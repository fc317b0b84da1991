"""How much quantized models differ from their base, on a text."""

import itertools
import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.collection.options import FilePath, Options, as_paths
from imatrix.collection.resources import Machine
from imatrix.collection.setup import chunk_size
from imatrix.corpus.chunks import Corpus
from imatrix.corpus.tokenizer import Tokenizer
from imatrix.engine.process import Remote
from imatrix.errors import MismatchError, OptionError, OutputError, TextError
from imatrix.formats import hub
from imatrix.formats.model import ModelHeader, read_model
from imatrix.formats.writing import check_writable, replacing
from imatrix.progress import Progress
from imatrix.quantizing import provenance
from imatrix.quantizing.scores import Evaluation, Tally, differences

log = logging.getLogger(__name__)

SCRATCH_BYTES = 4 << 30
_LANES = 2  # Chunks side by side: the fewer threads share a graph, the less they wait.
_OPTIONS = {"chunks", "from_chunk", "ctx_size", "threads", "progress", "verbose"}
_NAMELESS = ("stdin", "texts")  # Sources whose names say nothing of their text.


def evaluate(
    base: FilePath,
    *models: FilePath,
    files: FilePath | Sequence[FilePath] = (),
    texts: Iterable[Any] | None = None,
    html: FilePath | None = None,
    scratch_dir: FilePath | None = None,
    scratch_bytes: int | None = None,
    **options: Any,
) -> Evaluation:
    """Compare each of `models` with `base`, over the second half of each chunk of the text.

    `options` are `collect`'s for the text and for the engine, `threads`, `progress` and `verbose`.
    The base's predictions wait in a scratch file; a text that would overfill it is taken in rounds.
    """
    started = time.monotonic()
    named, paths = as_paths([base, *models]), as_paths([files])
    asked = _checked(options, len(named) > 1, bool(paths) or texts is not None)
    chunks, progress = asked.chunks, asked.progress
    corpus = Corpus(paths, texts, asked.text)
    headers = [read_model(hub.resolve(model, progress)) for model in named]
    if html is not None:
        check_writable(html, [*corpus.paths, *(path for h in headers for path in h.paths)])
    size = chunk_size(headers[0], asked.ctx_size, scoring=True)
    folder = _scratch_folder(scratch_dir)

    threads = asked.threads or Machine.here().cores
    arguments = headers[0].paths[0], asked.engine, size, threads, folder
    with Remote("imatrix.quantizing.judge:Judge", *arguments, verbose=asked.verbose) as judge:
        tokenizer = Tokenizer(partial(judge.call, "tokenize"), **judge.call("facts"))
        for header in headers[1:]:
            _vet(judge, header, headers[0], corpus)
        scored = size - size // 2 - 1
        per_round = _round_size(folder, 2 * scored * tokenizer.size, scratch_bytes, headers[0])
        first = asked.from_chunk
        stream = itertools.islice(corpus.chunks(tokenizer, size), first, chunks and first + chunks)
        tallies = [Tally() for _ in headers]
        with Progress(progress, "Evaluating") as bar:
            while batch := list(itertools.islice(stream, per_round)):
                done = len(tallies[0]) + len(batch)
                expected = max(
                    done, min((corpus.estimate_chunks() or 0) - first, chunks or math.inf)
                )
                bar.total = (expected if len(batch) == per_round else done) * size * len(headers)
                _round(judge, headers, tallies, batch, bar)

    if not (count := len(tallies[0])):
        raise TextError(f"The text ends before chunk {first + 1}; lower --from-chunk.")
    scores = [
        tally.score(os.fspath(name), sum(path.stat().st_size for path in header.paths))
        for name, header, tally in zip(named, headers, tallies, strict=True)
    ]
    for score in scores:
        if math.isnan(score.kld):
            log.warning("%s predicts NaN or infinity, so it has no figures.", score.path)
    if chunks and count < chunks:
        log.info("The text holds only %d of the %d chunks asked for.", count, chunks)
    result = Evaluation(
        base=scores[0],
        models=scores[1:],
        differences=differences(scores[1:], tallies[1:]),
        chunks=count,
        chunk_size=size,
        tokens=count * scored,
        seconds=time.monotonic() - started,
    )
    if html is not None:
        from imatrix.analysis.page import evaluation_page  # Plotly is slow to import.

        with replacing(html) as temporary:
            temporary.write_text(evaluation_page(asdict(result)["models"]), encoding="utf-8")
    return result


def _round(
    judge: Remote,
    headers: Sequence[ModelHeader],
    tallies: Sequence[Tally],
    batch: Sequence[NDArray[np.int32]],
    bar: Progress,
) -> None:
    """Runs the base and then each model on the same chunks."""
    for index, (header, tally) in enumerate(zip(headers, tallies, strict=True)):
        bar.show(f"model {index} of {len(headers) - 1}" if index else "base")
        lanes, notes = judge.call("load", header.paths[0], min(_LANES, len(batch)))
        for note in notes:
            log.info("%s: %s", header.paths[0].name, note)
        for start in range(0, len(batch), lanes):
            for scored in judge.call(
                "compare" if index else "record", batch[start : start + lanes]
            ):
                tally.add(scored)
                bar.advance(len(batch[0]))


def _checked(options: dict[str, Any], has_models: bool, has_text: bool) -> Options:
    if for_collecting := options.keys() & {field.name for field in fields(Options)} - _OPTIONS:
        raise OptionError(f"{min(for_collecting)} is an option of collect, not of evaluate.")
    asked = Options.of(options)
    if not has_models:
        raise OptionError("There is nothing to compare; name a quantized model after the base.")
    if not has_text:
        raise OptionError("There is no text; give one that took no part in calibrating.")
    return asked


def _vet(judge: Remote, model: ModelHeader, base: ModelHeader, corpus: Corpus) -> None:
    path = model.paths[0]
    if not judge.call("shares_vocabulary", path):
        raise MismatchError(
            f"{path} has another vocabulary than {base.paths[0]}, so their predictions cannot be "
            "compared; give the model that it was quantized from as the base."
        )
    names = [name for name in corpus.names if name not in _NAMELESS]
    if seen := provenance.calibrated_on(model, names):
        log.warning(
            "%s records %s as its calibration text, which flatters it; evaluate on another text.",
            path,
            seen[0],
        )


def _scratch_folder(given: FilePath | None) -> Path:
    if given is not None:
        if not (Path(given).is_dir() and os.access(given, os.W_OK)):
            raise OutputError(f"{given} is no folder to write in; choose another --scratch-dir.")
        return Path(given)
    # Many Linux systems keep /tmp in memory, and none /var/tmp.
    if os.name == "posix" and "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return Path("/var/tmp")
    return Path(tempfile.gettempdir())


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
