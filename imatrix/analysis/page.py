"""Pages of charts, each one file that needs no network."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from imatrix.analysis import charts
from imatrix.analysis.inspection import inspect, origin
from imatrix.matrix import Imatrix

MAX_PROBLEMS = 200

# Header, key, format.
_SCORES = [
    ("Bytes", "bytes", ",d"),
    ("KL divergence", "kld", ".4g"),
    ("Standard error", "kld_error", ".2g"),
    ("Same top token", "same_top", ".1%"),
    ("Perplexity", "perplexity", ".5g"),
]


def imatrix_page(matrix: Imatrix, title: str, report: Mapping[str, Any] | None = None) -> str:
    """`report` saves working out `inspect(matrix)` again."""
    report = report or inspect(matrix)
    with np.errstate(all="ignore"):
        drawn = [
            charts.tensor_map(report),
            charts.expert_map(matrix),
            charts.head_map(matrix),
            charts.strongest_columns(matrix),
        ]
    problems = sorted(report["problems"], key=lambda problem: problem["severity"] != "error")
    kinds = Counter(problem["kind"] for problem in problems)
    suspect = ", ".join(f"{kind}: {count}" for kind, count in kinds.items()) or "nothing"
    if problems[MAX_PROBLEMS:]:
        suspect += f" (the first {MAX_PROBLEMS} are listed below)"
    rows = [[p["tensor"] or "", p["severity"], p["message"]] for p in problems[:MAX_PROBLEMS]]
    facts = origin(report) | {"Suspect": suspect}
    return _render(title, facts, drawn, ["Tensor", "Severity", "Finding"], rows)


def evaluation_page(models: Sequence[Mapping[str, Any]]) -> str:
    """`models` as `imatrix evaluate --json` lists them."""
    rows = [
        [str(model["path"]), *(_figure(model.get(key), layout) for _, key, layout in _SCORES)]
        for model in models
    ]
    headers = ["Model", *(header for header, _, _ in _SCORES)]
    return _render("Quantized models", {}, [charts.size_against_divergence(models)], headers, rows)


def _figure(value: float | None, layout: str) -> str:
    return "-" if value is None or math.isnan(value) else format(value, layout)


def _render(
    title: str,
    facts: Mapping[str, str],
    drawn: Sequence[charts.Chart],
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    drawn = [chart for chart in drawn if chart.views]
    page = template.render(
        title=title,
        facts=facts,
        charts=drawn,
        figures=[list(chart.views.values()) for chart in drawn],
        headers=headers,
        rows=rows,
        plotly=get_plotlyjs(),
    )
    return page.encode(errors="replace").decode()  # A file's name need not be valid Unicode.
