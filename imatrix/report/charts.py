"""Plotly figures, as plain data: what the pages draw."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.analysis.coverage import RARE_ROWS, expert_rows
from imatrix.analysis.statistics import layer_labels
from imatrix.matrix import Imatrix, Place, in_model_order
from imatrix.report.labels import visible

Figure = dict[str, Any]

MAX_LAYERS = 512
MAX_CELLS_A_LAYER = 2048
STRONGEST = 15
_BLOCK = 64  # Stands in for a head where their number is unknown.


@dataclass
class Chart:
    title: str
    note: str
    views: dict[str, Figure] = field(default_factory=dict)
    """By name; the reader chooses among several. With none, the chart is left out."""


def tensor_map(report: Mapping[str, Any]) -> Chart:
    chart = Chart(
        "Layers × tensors", "What each weight is multiplied by. Blank cells have no data."
    )
    entries = [entry for entry in report["entries"] if entry["layer"] is not None]
    kinds = sorted({Place.of(entry["name"]).kind for entry in entries})[:MAX_CELLS_A_LAYER]
    layers = list(dict.fromkeys(entry["layer"] for entry in entries))[:MAX_LAYERS]
    rows, columns = {kind: i for i, kind in enumerate(kinds)}, {x: i for i, x in enumerate(layers)}
    for view, key in {"Mean importance": "importance", "Entropy, %": "entropy"}.items():
        grid = np.full((len(kinds), len(layers)), np.nan)
        for entry in entries:
            row, column = rows.get(Place.of(entry["name"]).kind), columns.get(entry["layer"])
            if row is not None and column is not None:
                grid[row, column] = entry[key]
        if entries:
            figure = _heat_map(grid, ("layer", layers), ("", kinds), log=key == "importance")
            chart.views[view] = figure
    return chart


def type_map(types: Mapping[str, tuple[str, float]]) -> Chart:
    """From each tensor's type and its bits per weight."""
    chart = Chart("Layers × tensors", "Bits per weight. Point at a cell for its type.")
    places = {name: place for name in types if (place := Place.of(name)).layer is not None}
    cells = {(p.stack + p.kind, p.layer or 0): types[name] for name, p in places.items()}
    kinds = sorted({kind for kind, _ in cells})[:MAX_CELLS_A_LAYER]
    layers = sorted({layer for _, layer in cells})[:MAX_LAYERS]
    if cells:
        grid = [[cells.get((kind, layer), ("", np.nan)) for layer in layers] for kind in kinds]
        bits = np.array([[bits for _, bits in row] for row in grid])
        figure = chart.views["Bits"] = _heat_map(bits, ("layer", layers), ("", kinds), log=False)
        figure["data"][0] |= {
            "text": [[_text(name) for name, _ in row] for row in grid],
            "hovertemplate": "%{y}, layer %{x}: %{text}, %{customdata} bits<extra></extra>",
        }
    return chart


def expert_map(matrix: Imatrix) -> Chart:
    note = f"Rows that each expert saw. Red: never seen. Orange: under {RARE_ROWS} rows."
    chart = Chart("Layers × experts", note)
    if layers := expert_rows(matrix):
        # A layer with two sets of experts has two rows, which need two labels.
        several = len({name for name, _ in layers}) < len(layers)
        rows = {f"{name} ({n})" if several else name: row for (name, n), row in layers.items()}
        figure, grid = _by_layer(rows, "expert")
        for colour, cells in (("#d62728", grid == 0), ("#ff9d2e", (grid > 0) & (grid < RARE_ROWS))):
            if cells.any():
                figure["data"].append(
                    {key: figure["data"][0][key] for key in ("type", "x", "y")}
                    | {"z": _numbers(np.where(cells, 1, np.nan)), "hoverinfo": "skip"}
                    | {"colorscale": [[0, colour], [1, colour]], "showscale": False}
                )
        chart.views["Rows"] = figure
    return chart


def head_map(matrix: Imatrix) -> Chart:
    chart = Chart("Attention heads", "Each head's mean importance over that of its layer.")
    known = int(matrix.metadata.get("model", {}).get("heads") or 0)
    known = known or next((entry.matrices for entry in matrix.values() if entry.per_head), 0)
    views: dict[tuple[str, str], dict[str, NDArray[Any]]] = {}
    labels = layer_labels(matrix)
    for name in in_model_order(labels):
        entry, kind, unit = matrix[name], Place.of(name).kind, "head"
        if entry.per_head:
            heads = entry.matrices
        elif kind in ("attn_output", "attn_o") and entry.matrices == 1:
            # Its input is the heads' results, end to end.
            heads = known
            if not known or entry.columns % known:
                heads, unit = entry.columns // _BLOCK, f"block of {_BLOCK} columns"
        else:
            continue
        if heads and entry.squares.size % heads == 0 and entry.counts.any():
            means = entry.importance.reshape(heads, -1).mean(axis=1)
            views.setdefault((kind, unit), {})[labels[name]] = means / means.mean()
    for (kind, unit), rows in views.items():
        chart.views[f"{kind}, by {unit}"] = _by_layer(rows, unit)[0]
    if any(unit != "head" for _, unit in views):
        chart.note += " This file does not record the number of heads, so blocks stand in."
    return chart


def strongest_columns(matrix: Imatrix) -> Chart:
    chart = Chart("Strongest columns", "The share of a tensor's input energy in its top column.")
    found: dict[tuple[object, ...], tuple[float, list[str], str]] = {}
    for name in in_model_order(matrix):
        entry, place = matrix[name], Place.of(name)
        row, column = divmod(int(entry.squares.argmax()), entry.columns)
        share = float(entry.squares[row, column] / entry.squares.sum())
        if 0 < share <= 1:
            where = f"{'head' if entry.per_head else 'expert'} {row}, " * (entry.matrices > 1)
            # Tensors that share their input, as q, k and v do, share a bar.
            key = place.stack, place.layer, row, column, round(share, 6)
            names = found.setdefault(key, (share, [], f"{where}column {column}"))[1]
            names.append(place.kind if names else name.removesuffix(".weight"))
    top = sorted(found.values(), key=lambda bar: -bar[0])[:STRONGEST]
    if top:
        bars = {
            "type": "bar",
            "orientation": "h",
            "x": [share for share, _, _ in top],
            "y": [_text(", ".join(names[:3])) for _, names, _ in top],
            "text": [where for _, _, where in top],
            "constraintext": "none",
            "textfont": {"size": 11},
            "textangle": 0,
            "marker": {"color": "#31688e"},
            "hovertemplate": "%{y}, %{text}: %{x:.1%}<extra></extra>",
        }
        layout = _layout(len(top)) | {"xaxis": {"tickformat": ".0%"}, "bargap": 0.1}
        chart.views["Share"] = {"data": [bars], "layout": layout}
    return chart


def _by_layer(rows: Mapping[str, NDArray[Any]], unit: str) -> tuple[Figure, NDArray[Any]]:
    layers = list(rows)[:MAX_LAYERS]
    width = min(max(len(rows[layer]) for layer in layers), MAX_CELLS_A_LAYER)
    grid = np.full((len(layers), width), np.nan)
    for cells, layer in zip(grid, layers, strict=True):
        cells[: len(rows[layer])] = rows[layer][:width]
    names = [layer.replace("blk.", "", 1) for layer in layers]
    return _heat_map(grid, (unit, range(width)), ("layer", names), log=True), grid


def _heat_map(
    grid: NDArray[Any], x: tuple[str, Sequence[Any]], y: tuple[str, Sequence[Any]], *, log: bool
) -> Figure:
    shades = np.log10(np.where(grid > 0, grid, np.nan)) if log else grid
    colour_bar: dict[str, Any] = {"thickness": 12, "outlinewidth": 0}
    if log and (finite := shades[np.isfinite(shades)]).size:
        ticks = np.unique(np.linspace(finite.min(), finite.max(), 5))
        labels = [f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}" for value in 10**ticks]
        colour_bar |= {"tickvals": ticks.tolist(), "ticktext": labels}
    trace = {
        "type": "heatmap",
        "x": [_text(label) for label in x[1]],
        "y": [_text(label) for label in y[1]],
        "z": _numbers(shades),
        "customdata": _numbers(grid),
        "colorscale": "Viridis",
        "colorbar": colour_bar,
        "hovertemplate": f"{y[0]} %{{y}}, {x[0]} %{{x}}: %{{customdata}}<extra></extra>",
    }
    layout = _layout(len(grid))
    layout["xaxis"] = {"type": "category", "automargin": True, "title": {"text": x[0]}}
    layout["xaxis"] |= {"showgrid": False, "nticks": 17, "tickangle": 0}
    layout["yaxis"] |= {"title": {"text": y[0]}} | ({} if y[0] else {"dtick": 1})
    if not y[0]:  # Every tensor's name needs its line.
        layout["height"] = max(layout["height"], 60 + 16 * len(grid))
    return {"data": [trace], "layout": layout}


def _layout(rows: int) -> dict[str, Any]:
    return {
        "height": max(330, min(60 + 9 * rows, 700)),
        "margin": {"t": 10, "r": 10, "b": 40, "l": 40},
        "yaxis": {"type": "category", "autorange": "reversed", "automargin": True}
        | {"showgrid": False, "ticksuffix": " "},
    }


def _numbers(grid: NDArray[Any]) -> list[list[float | None]]:
    """Short, and valid as JSON."""
    return [[float(f"{x:.6g}") if math.isfinite(x) else None for x in row] for row in grid.tolist()]


def _text(label: object) -> str:
    """Plotly reads tags and entities in every label."""
    return html.escape(visible(str(label)), quote=False)
