"""All that can be said of an imatrix without its model."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from imatrix.analysis import suspects
from imatrix.analysis.coverage import coverage
from imatrix.analysis.statistics import layer_labels, statistics
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.shards import missing_shards
from imatrix.matrix import Entry


def inspect(source: ImatrixSource) -> dict[str, Any]:
    """The report that `imatrix inspect --json` prints, with NaN for an undefined figure."""
    matrix, _ = given(source)
    figures, labels, neutral = statistics(matrix), layer_labels(matrix), matrix.neutral
    experts = coverage(matrix)
    return {
        "format": matrix.format,
        "chunk_count": matrix.chunk_count,
        "chunk_size": matrix.chunk_size,
        "datasets": list(matrix.datasets),
        "model": matrix.metadata.get("model"),
        "settings": matrix.metadata.get("settings"),
        "shard": matrix.metadata.get("shard"),
        "missing_shards": missing_shards(matrix.metadata),
        "coverage": experts and asdict(experts) | {"summary": experts.summary()},
        "entries": [
            {"name": name, "layer": labels.get(name), "neutral": name in neutral}
            | _describe(matrix[name])
            | tensor
            for name, tensor in figures.tensors.items()
        ],
        "layers": [{"layer": label} | layer for label, layer in figures.layers.items()],
        "problems": [asdict(problem) for problem in suspects.find(matrix)],
    }


def origin(report: Mapping[str, Any]) -> dict[str, str]:
    """Where the imatrix of a report came from, as labelled lines."""
    model, shard, experts = report["model"] or {}, report["shard"], report["coverage"]
    assumed = " (an assumed size: .dat does not record it)" if report["format"] == "dat" else ""
    share = shard and "{index}/{count} of a run".format_map(shard)
    facts = {
        "Model": ", ".join(filter(None, map(model.get, ("name", "architecture")))),
        "Datasets": ", ".join(report["datasets"]),
        "Chunks": f"{report['chunk_count']} of {report['chunk_size']} tokens{assumed}",
        "Settings": _settings(report["settings"] or {}),
        "Shards": share or "; ".join(report["missing_shards"]),
        "Experts": experts and "{summary}; fewest rows {fewest_rows}".format_map(experts),
    }
    return {label: text for label, text in facts.items() if text}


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
