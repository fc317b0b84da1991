"""All that can be said of an imatrix without its model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from imatrix.analysis import balance, suspects
from imatrix.analysis.coverage import coverage
from imatrix.analysis.statistics import layer_labels, statistics
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.shards import missing_shards
from imatrix.matrix import Entry, Imatrix
from imatrix.report import charts, page as pages
from imatrix.report.tables import Table

_MOST_PROBLEMS = 200


def inspect(source: ImatrixSource) -> dict[str, Any]:
    """The report that `imatrix inspect --json` prints, with NaN for an undefined figure."""
    matrix, _ = given(source)
    figures = statistics(matrix)
    labels = layer_labels(matrix)
    neutral = matrix.neutral
    experts = coverage(matrix)

    def listed(balances: Mapping[str, balance.Balance | None]) -> list[dict[str, Any]]:
        unknown = dict.fromkeys(field.name for field in fields(balance.Balance))
        return [
            {"name": name, "layer": labels.get(name)} | (vars(found) if found else unknown)
            for name, found in balances.items()
        ]

    return {
        "format": matrix.format,
        "chunk_count": matrix.chunk_count,
        "chunk_size": matrix.chunk_size,
        "datasets": list(matrix.datasets),
        "model": matrix.metadata.get("model"),
        "settings": matrix.metadata.get("settings"),
        "shard": matrix.metadata.get("shard"),
        "missing_shards": missing_shards(matrix.metadata),
        "coverage": asdict(experts) | {"summary": experts.summary()} if experts else None,
        "entries": [
            {"name": name, "layer": labels.get(name), "neutral": name in neutral}
            | _describe(matrix[name])
            | tensor
            for name, tensor in figures.tensors.items()
        ],
        "layers": [{"layer": label} | layer for label, layer in figures.layers.items()],
        "heads": listed(balance.of_heads(matrix)),
        "experts": listed(balance.of_experts(matrix)),
        "problems": [asdict(problem) for problem in suspects.find(matrix)],
    }


def origin(report: Mapping[str, Any]) -> dict[str, str]:
    """Where the imatrix of a report came from, as labelled lines."""
    model = report["model"] or {}
    assumed = " (an assumed size: .dat does not record it)" if report["format"] == "dat" else ""
    facts = {
        "Model": ", ".join(filter(None, map(model.get, ("name", "architecture")))),
        "Datasets": ", ".join(report["datasets"]),
        "Chunks": f"{report['chunk_count']} of {report['chunk_size']} tokens{assumed}",
        "Settings": _settings(report["settings"] or {}),
        "Shards": "; ".join(report["missing_shards"]),
    }
    if report["shard"]:
        facts["Shards"] = "{index}/{count} of a run".format_map(report["shard"])
    if report["coverage"]:
        facts["Experts"] = "{summary}; fewest rows {fewest_rows}".format_map(report["coverage"])
    return {label: text for label, text in facts.items() if text}


def page(matrix: Imatrix, title: str, report: Mapping[str, Any]) -> str:
    """Charts of an imatrix, with the origin and the findings from its report."""
    with np.errstate(all="ignore"):
        heads = charts.head_maps(matrix)
        drawn = [
            *charts.tensor_map(report),
            *heads[:1],
            charts.expert_map(matrix),
            *heads[1:],
            charts.strongest_columns(matrix),
        ]
    problems = sorted(report["problems"], key=lambda problem: problem["severity"] != "error")
    kinds = Counter(problem["kind"] for problem in problems)
    suspect = ", ".join(f"{kind}: {count}" for kind, count in kinds.items()) or "nothing"
    if len(problems) > _MOST_PROBLEMS:
        suspect += f" (the first {_MOST_PROBLEMS} are listed below)"
    rows = [[p["tensor"], p["severity"], p["message"]] for p in problems[:_MOST_PROBLEMS]]
    table = Table(["Tensor", "Severity", "Finding"], rows, left=3)
    return pages.page(title, origin(report) | {"Suspect": suspect}, drawn, table, "Findings")


def _settings(settings: Mapping[str, Any]) -> str:
    """Those that are set, and nested ones in brackets."""
    return ", ".join(
        f"{key} ({_settings(value)})" if isinstance(value, dict) else f"{key}={value}"
        for key, value in settings.items()
        if value is not None and value is not False
    )


def _describe(entry: Entry) -> dict[str, Any]:
    return {
        "columns": entry.columns,
        "matrices": entry.matrices,
        "per_head": entry.per_head,
        "min_count": int(entry.counts.min()),
        "max_count": int(entry.counts.max()),
        "guessed": entry.guessed,
        "has_sums": entry.sums is not None,
    }
