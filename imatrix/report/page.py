"""Pages of charts, each one file that needs no network."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from imatrix.matrix import Imatrix
from imatrix.report import charts
from imatrix.report.labels import visible
from imatrix.tools.inspect import inspect, origin

MAX_PROBLEMS = 200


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


def evaluation_page(
    title: str,
    facts: Mapping[str, str],
    svg: str | None,
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
) -> str:
    """`svg` goes into the page as it is. Every column of the table but the first holds figures."""
    return _render(title, facts, [], headers, rows, svg=svg, bars=True, numeric=True)


def plan_page(
    title: str,
    facts: Mapping[str, str],
    types: charts.Chart,
    svg: str,
    others: Sequence[Sequence[str]],
) -> str:
    """`others` has a row for each tensor outside the layers."""
    return _render(title, facts, [types], ["Tensor", "Type", "Bits per weight"], others, svg=svg)


def _render(
    title: str,
    facts: Mapping[str, str],
    drawn: Sequence[charts.Chart],
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    **more: object,
) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_shown)
    drawn = [chart for chart in drawn if chart.views]
    return environment.from_string(source).render(
        title=title,
        facts=facts,
        charts=drawn,
        figures=[list(chart.views.values()) for chart in drawn],
        headers=headers,
        rows=rows,
        plotly=get_plotlyjs,
        **more,
    )


def _shown(value: object) -> object:
    """Every text passes here on its way into a page. Markup, which is a kind of str, is ours."""
    return visible(value) if type(value) is str else value
