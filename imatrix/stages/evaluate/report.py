"""An evaluation as it is published: a Markdown or CSV table, a chart, and a page with both.

Files are named without their folders, except where it takes one to tell two apart.
"""

import csv
import dataclasses
import io
import math
import re
from collections.abc import Iterator

from imatrix.report import scatter
from imatrix.report.labels import file_names, labels, visible
from imatrix.stages.evaluate.columns import MISSING, columns, parts
from imatrix.stages.evaluate.scores import Evaluation, Score

# What Markdown reads as markup, or turns into a link. An underscore within a word is neither.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!#:@]|(?<![^\W_])_|_(?![^\W_])|(?i:(?<=www))\.")
_FORMULA = ("=", "+", "-", "@")


def markdown_table(result: Evaluation) -> str:
    """The table, and under it a sentence on how it was measured."""
    headers, rows = _table(result)
    rule = [":--", *["--:"] * (len(headers) - 1)]
    body = ([markdown_text(name), *cells] for name, *cells in rows)
    lines = "".join(f"| {' | '.join(row)} |\n" for row in (headers, rule, *body))
    return f"{lines}\n{markdown_text(method(result))}\n"


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is, in a table too."""
    return _MARKUP.sub(r"\\\g<0>", visible(text))


def csv_table(result: Evaluation) -> str:
    """Every figure in full, under its key in `--json`. An empty `source` is the whole text."""
    apart = "path", "source", "sources", "error", "calibrated_on"
    keys = [each.name for each in dataclasses.fields(Score) if each.name not in apart]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["model", "role", "source", *keys])
    for name, score, is_base in _rows(result):
        role = "base" if is_base else "failed" if score.error else "model"
        values = (getattr(score, key) for key in keys)
        figures = ["" if value is None or math.isnan(value) else value for value in values]
        writer.writerow([_inert(name), role, _inert(score.source or ""), *figures])
    return file.getvalue()


def chart_svg(result: Evaluation) -> str:
    """Size against divergence, or against 1 - cosine. A line joins the best for their size."""
    points = []
    for label, score in zip(labels([s.path for s in result.models]), result.models, strict=True):
        if score.cosine is not None:
            points.append(
                scatter.Point(label, score.bytes, 1 - score.cosine, score.cosine_error or 0)
            )
        elif math.isfinite(score.kld):
            points.append(scatter.Point(label, score.bytes, score.kld, score.kld_error or 0))
    measure = "1 − cosine" if result.embeddings else "Mean KL divergence"
    return scatter.chart(points, measure, method(result))


def page(result: Evaluation) -> str:
    """One HTML file, which needs neither a network nor scripts."""
    from imatrix.report.page import evaluation_page  # Jinja is slow to import.

    facts = {
        "Base": _base_name(result),
        "Text": ", ".join(result.texts),
        "Context": f"{result.chunk_size:,} tokens",
        "Chunks": f"{result.chunks:,}",
        "Tokens scored": f"{result.tokens:,}",
        "Cache": _cache(result),
        "llama.cpp": result.build,
    }
    shown = {label: visible(text) for label, text in facts.items() if text}
    chart = chart_svg(result) if result.models else None
    return evaluation_page(f"Evaluation of {shown['Base']}", shown, chart, *_table(result))


def method(result: Evaluation) -> str:
    """A sentence that names the base, the text, the context and the tokens."""
    against = f" against {_base_name(result)}" if result.models else ""
    chunks = f"{result.chunks:,} chunk{'s' * (result.chunks != 1)} of {result.chunk_size:,}"
    cache = _cache(result) and f" The cache had {_cache(result)}."
    texts = ", ".join(result.texts)
    scored = f"{result.tokens:,} tokens scored in {chunks}"
    return f"Measured{against} on {texts}; {scored}.{cache}{_flattery(result)}"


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


def _rows(result: Evaluation) -> Iterator[tuple[str, Score, bool]]:
    """Each row's name, its figures, and whether they are the base's."""
    names = [_base_name(result), *file_names([score.path for score in result.models])]
    for index, (name, score) in enumerate(zip(names, [result.base, *result.models], strict=True)):
        for each in (score, *parts(score)):
            yield name, each, not index


def _table(result: Evaluation) -> tuple[list[str], list[list[str]]]:
    shown, rows = columns(result.embeddings, bool(result.models)), []
    for name, score, is_base in _rows(result):
        cells = [column.cell(score, is_base) for column in shown]
        if score.source is not None:
            name, cells[0] = f"{name} on {score.source}", MISSING
        elif score.error or (is_base and result.models):
            name += " (failed)" if score.error else " (base)"
        rows.append([visible(name), *cells])
    return ["Model", *(column.header for column in shown)], rows


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" * text.lstrip().startswith(_FORMULA) + visible(text)
