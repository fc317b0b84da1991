"""How much quantized models differ from their base, on a text."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from imatrix.errors import ImatrixError, OptionError, OutputError
from imatrix.evaluation import noise, report
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.formats import file_kinds, hub
from imatrix.formats.model import read_model
from imatrix.options.answers import AnswerOptions
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import EvaluateKeywords
from imatrix.options.run import RunOptions
from imatrix.options.text import TextOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.stages.evaluate import bases
from imatrix.stages.evaluate.examiner import Examiner, count_of
from imatrix.stages.evaluate.passages import Text
from imatrix.stages.evaluate.rounds import Rounds
from imatrix.stages.evaluate.scorer import Scorer
from imatrix.stages.evaluate.subjects import METHOD, Candidate, Reference
from imatrix.stages.evaluate.workspace import scratch_root, workspace
from imatrix.store.keys import Key
from imatrix.store.outputs import Kind, beside, claiming_all, replacing

log = logging.getLogger(__name__)


class Report(NamedTuple):
    path: FilePath
    kind: Kind
    render: Callable[[Evaluation], str]


@documented("evaluate")
def evaluate(
    base: FilePath,
    *models: FilePath,
    files: FilePath | Sequence[FilePath] = (),
    texts: Iterable[Any] | None = None,
    save_base: FilePath | None = None,
    html: FilePath | None = None,
    svg: FilePath | None = None,
    markdown: FilePath | None = None,
    csv: FilePath | None = None,
    on_score: Callable[[Score], object] | None = None,
    scratch_dir: FilePath | None = None,
    scratch_bytes: int | None = None,
    **options: Unpack[EvaluateKeywords],
) -> Evaluation:
    """Compares each of `models` with `base` on a text, and with `generate` by their answers too.

    `base` is a model, a file from `save_base`, or llama-perplexity's --kl-divergence-base file.
    `on_score` is called with the base's Score and then with each model's, as soon as it is done.
    An interrupted run goes on where it stopped, unless `resume` is False.

    If a model or an output fails, the rest are still done. The first error is then raised, and has
    the result as its `evaluation`.
    """
    given = accepted(options, "evaluate")
    asked = RunOptions.of(given)
    named = [(html, file_kinds.PAGE, report.page), (svg, file_kinds.CHART, report.chart_svg)]
    named.append((markdown, file_kinds.MARKDOWN, report.markdown_table))
    named.append((csv, file_kinds.CSV, report.csv_table))
    return run_evaluation(
        as_paths(base, *models),
        Text(as_paths(files), texts, asked.text),
        asked,
        reports=[Report(path, kind, render) for path, kind, render in named if path is not None],
        generate=AnswerOptions.of(given).generate,
        save_base=save_base,
        on_score=on_score,
        scratch_dir=scratch_dir,
        scratch_bytes=scratch_bytes,
    )


def for_scoring(options: RunOptions, chunks: int | None, size: int | None) -> RunOptions:
    """A workflow's options, without those that say how calibration text is read and run."""
    apart: dict[str, Any] = {"from_chunk": 0, "matmul": "auto", "nextn": False, "sums": "auto"}
    return replace(options, chunks=chunks, ctx_size=size, text=TextOptions(), **apart)


def run_evaluation(
    paths: Sequence[FilePath],
    text: Text,
    asked: RunOptions,
    *,
    reports: Sequence[Report] = (),
    generate: int | None = None,
    save_base: FilePath | None = None,
    on_score: Callable[[Score], object] | None = None,
    scratch_dir: FilePath | None = None,
    scratch_bytes: int | None = None,
) -> Evaluation:
    """As `evaluate`. The first of the `paths` is the base."""
    started = time.monotonic()
    name, *others = (os.fspath(each) for each in paths)
    root = scratch_root(scratch_dir)
    path = hub.resolve(name, asked.progress is True)
    file = bases.open_base(path)
    if file and save_base is not None:
        raise OptionError(f"{name} is a saved base already; leave out --save-base.")
    if file:
        generate = count_of(name, file.transcript, generate)

    with ExitStack() as stack:
        scorer = stack.enter_context(Scorer(asked))
        scorer.media = text.media
        scorer.will_speak = bool(generate)
        header = None if file else read_model(path)
        candidates = [Candidate.named(other, asked.progress) for other in others]
        headers = filter(None, (header, *(candidate.header for candidate in candidates)))
        parts = [part for each in headers for part in each.paths]
        inputs: list[FilePath] = [path, *others, *text.corpus.paths, *parts]
        claims = [(each.path, each.kind) for each in reports]
        if save_base is not None:
            claims.append((save_base, file_kinds.SAVED_BASE))
            claims.append((beside(save_base, ".partial"), file_kinds.SAVED_BASE))
        stack.enter_context(claiming_all(claims, inputs))
        _require_one(candidates)
        if file:
            reference = Reference.of_file(name, file, asked)
        else:
            assert header
            alone = not candidates and save_base is None
            reference = Reference.of_model(name, header, text, asked, scorer, alone)
        reference.vet(candidates, text, asked.engine, scorer)
        _require_one(candidates)
        facts = reference.facts
        passages = reference.passages
        if asked.chunks and len(passages) < asked.chunks:
            log.info(
                "The text holds only %d of the %d chunks asked for.", len(passages), asked.chunks
            )

        key = Key(METHOD, facts.identity, text={"tokens": passages.digest()})
        space = stack.enter_context(workspace(root, key, asked.resume is not False))
        target = None if save_base is None else Path(save_base)
        tell = on_score or (lambda score: None)
        with scorer.bar:
            examiner = None
            if generate:
                examiner = Examiner(reference, scorer, space, generate, text.template)
            rounds = Rounds(reference, scorer, space, asked, tell, target, scratch_bytes, examiner)
            rounds.run(candidates)
        result = Evaluation(
            base=rounds.scores[0],
            models=rounds.scores[1:],
            differences=noise.differences(rounds.scores[1:]),
            ties=noise.ties(rounds.scores[1:]),
            chunks=len(passages),
            chunk_size=passages.size,
            tokens=rounds.scores[0].tokens,
            seconds=time.monotonic() - started,
            base_name=facts.name,
            texts=list(passages.by_source()),
            embeddings=facts.embeds,
            cache_type_k=asked.engine.cache_type_k,
            cache_type_v=asked.engine.cache_type_v,
            build=scorer.build,
        )
        errors = [*_write(result, reports), *(each.error for each in candidates if each.error)]
        if errors:
            errors[0].evaluation = result  # type: ignore[attr-defined]
            raise errors[0]
    return result


def _require_one(candidates: Sequence[Candidate]) -> None:
    """With no model left to go on with, the first one's error is the run's."""
    errors = [candidate.error for candidate in candidates if candidate.error]
    if errors and len(errors) == len(candidates):
        for error in errors[1:]:
            log.warning("%s", error)
        raise errors[0]


def _write(result: Evaluation, reports: Sequence[Report]) -> list[ImatrixError]:
    """Gives the errors of those that could not be written."""
    errors: list[ImatrixError] = []
    for path, _, render in reports:
        try:
            with replacing(path) as temporary:
                temporary.write_text(render(result), encoding="utf-8", newline="")
        except OutputError as error:
            errors.append(error)
    return errors
