"""An evaluation as it is published: a Markdown or CSV table, a chart, and a page with both.

Files are named without their folders, except where it takes one to tell two apart.
"""

import dataclasses
import math
from collections.abc import Iterator

from imatrix.evaluation.columns import ANSWER_HEADERS, MISSING, answer_cells, columns, parts
from imatrix.evaluation.scores import Answers, Evaluation, Score
from imatrix.report import page as pages
from imatrix.report.labels import file_names, labels
from imatrix.report.scatter import Point, Scatter
from imatrix.report.tables import Table, markdown_text


def markdown_table(result: Evaluation) -> str:
    """The table, and under it a sentence on how it was measured."""
    headers, rows, _ = _table(result)
    named = [header in ("Model", "Equal to") for header in headers]
    rows = [
        [markdown_text(str(cell)) if name else cell for cell, name in zip(row, named, strict=True)]
        for row in rows
    ]
    table = Table(headers, rows)
    notes = " ".join([method(result), *faults(result)])
    return f"{table.markdown()}\n\n{markdown_text(notes)}\n"


def csv_table(result: Evaluation) -> str:
    """Every figure in full, under its key in `--json`. An empty `source` is the whole text."""
    apart = "path", "source", "sources", "error", "calibrated_on", "chunk_klds", "answers"
    keys = [each.name for each in dataclasses.fields(Score) if each.name not in apart]
    of_answers = []
    if result.base.answers:
        of_answers = [each.name for each in dataclasses.fields(Answers) if each.name != "each"]
    rows = []
    for name, role, score in _rows(result):
        row = [name, role, score.source, *(getattr(score, key) for key in keys)]
        rows.append(row + [getattr(score.answers, key, None) for key in of_answers])
    headers = ["model", "role", "source", *keys, *(f"answers_{key}" for key in of_answers)]
    return Table(headers, rows).csv()


def chart_svg(result: Evaluation) -> str:
    """Size against divergence, or against 1 - cosine. A line joins the best for their size."""
    return _chart(result).svg(method(result))


def page(result: Evaluation) -> str:
    """One HTML file, which needs neither a network nor scripts."""
    facts = {
        "Base": _base_name(result),
        "Text": ", ".join(result.texts),
        "Context": f"{result.chunk_size:,} tokens",
        "Chunks": f"{result.chunks:,}",
        "Tokens scored": f"{result.tokens:,}",
        "Cache": _cache(result),
        "llama.cpp": result.build,
        "Broken": " ".join(faults(result)),
    }
    title = f"Evaluation of {facts['Base']}"
    return pages.page(title, facts, [_chart(result)], _table(result), "Figures")


def method(result: Evaluation) -> str:
    """A sentence that names the base, the text, the context and the tokens."""
    against = f" against {_base_name(result)}" if result.models else ""
    chunks = "1 chunk" if result.chunks == 1 else f"{result.chunks:,} chunks"
    cache = f" The cache had {_cache(result)}." if _cache(result) else ""
    texts = ", ".join(result.texts)
    scored = f"{result.tokens:,} tokens scored in {chunks} of {result.chunk_size:,}"
    answers = result.base.answers
    checked = f" Prompts answered: {answers.count}." if answers else ""
    return f"Measured{against} on {texts}; {scored}.{checked}{cache}{_flattery(result)}"


def faults(result: Evaluation) -> list[str]:
    """A sentence for each model that its answers show to be broken."""
    named = zip(file_names([score.path for score in result.models]), result.models, strict=True)
    return [f"{name} is broken: {score.broken}." for name, score in named if score.broken]


def _chart(result: Evaluation) -> Scatter:
    points = []
    for label, score in zip(labels([s.path for s in result.models]), result.models, strict=True):
        if score.cosine is not None:
            points.append(Point(label, score.bytes, 1 - score.cosine, score.cosine_error or 0))
        elif math.isfinite(score.kld):
            points.append(Point(label, score.bytes, score.kld, score.kld_error or 0))
    measure = "1 − cosine" if result.embeddings else "Mean KL divergence"
    note = "Lower and further left is better. Bars span one standard error each way."
    return Scatter(points, measure, note + _flattery(result))


def _flattery(result: Evaluation) -> str:
    texts = dict.fromkeys(score.calibrated_on for score in result.models if score.calibrated_on)
    if not texts:
        return ""
    return f" The calibration text included {', '.join(texts)}, which flatters these figures."


def _cache(result: Evaluation) -> str:
    types = result.cache_type_k, result.cache_type_v
    return "" if types == ("f16", "f16") else "{} keys and {} values".format(*types)


def _base_name(result: Evaluation) -> str:
    return result.base_name or file_names([result.base.path])[0]


def _rows(result: Evaluation) -> Iterator[tuple[str, str, Score]]:
    """Each row's name, role and figures."""
    names = [_base_name(result), *file_names([score.path for score in result.models])]
    for index, (name, score) in enumerate(zip(names, [result.base, *result.models], strict=True)):
        role = "failed" if score.error else "model"
        for each in (score, *parts(score)):
            yield name, "base" if index == 0 else role, each


def _table(result: Evaluation) -> Table:
    shown = columns(result.embeddings, bool(result.models))
    headers = ["Model", *(column.header for column in shown)]
    if result.ties:
        headers.append("Equal to")
    answered = bool(result.base.answers and result.models)
    if answered:
        headers += ANSWER_HEADERS
    paths = [score.path for score in result.models]
    short = dict(zip(paths, labels(paths), strict=True))
    rows = []
    for name, role, score in _rows(result):
        is_model = role != "base" and score.source is None
        if score.source is not None:
            name += f" on {score.source}"
        elif role != "model" and result.models:
            name += f" ({role})"
        row = [name, *(column.cell(score, role == "base") for column in shown)]
        if result.ties:
            equals = [short[path] for path in result.equal_to(score.path)] if is_model else []
            row.append(", ".join(equals) or MISSING)
        if answered:
            row += answer_cells(score) if is_model else [MISSING] * len(ANSWER_HEADERS)
        rows.append(row)
    return Table(headers, rows)
