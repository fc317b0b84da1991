"""Heat maps and bars, as the plain data that a page draws."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from imatrix.analysis.balance import DEAD, DOMINANT, Balance, of_heads
from imatrix.analysis.coverage import RARE_ROWS, expert_rows
from imatrix.analysis.statistics import layer_labels
from imatrix.matrix import PER_HEAD, Imatrix, Place, in_model_order
from imatrix.report.text import figure

MAX_ROWS = 512
MAX_COLUMNS = 2048
STRONGEST = 15
_BLOCK = 64  # Stands in for a head where their number is unknown.
_VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])
_UNSEEN = "#d62728"
_RARE = "#ff9d2e"

Position = tuple[str, object]
"""The labels of a row and a column."""


class Cell(NamedTuple):
    colour: str
    text: str
    mark: str = ""


class HeatMap:
    """Values as colours, with rows and columns in the order in which `values` first has them."""

    def __init__(
        self, title: str, note: str, across: str, values: Mapping[Position, float], log: bool = True
    ) -> None:
        self.title = title
        self.note = note
        self.across = across
        self.rows = list(dict.fromkeys(row for row, _ in values))[:MAX_ROWS]
        self.columns = list(dict.fromkeys(column for _, column in values))[:MAX_COLUMNS]
        self.step = 2 ** (max(len(self.columns) - 1, 0) // 8).bit_length()  # Between labels.
        finite = {position: value for position, value in values.items() if math.isfinite(value)}
        scaled = [value for value in finite.values() if value > 0 or not log] or [1]
        spaced = np.geomspace if log else np.linspace
        levels = spaced(min(scaled), max(scaled), 65)
        colours = _colours(len(levels))
        indices = levels.searchsorted(list(finite.values())).clip(max=64)
        self.cells = {
            position: Cell(colours[index], figure(value))
            for (position, value), index in zip(finite.items(), indices, strict=True)
        }
        self.marks: dict[str, str] = {}  # What each kind of mark on a cell means.
        self.legend: dict[str, str] = {}
        for level, colour in zip(levels[::16], colours[::16], strict=True):
            self.legend.setdefault(figure(level, 3), colour)


class Bars(NamedTuple):
    title: str
    note: str
    bars: list[tuple[float, str, str]]
    """Each one's share, name and detail, the longest first."""


def tensor_map(report: Mapping[str, Any]) -> list[HeatMap]:
    entries = [entry for entry in report["entries"] if entry["layer"] is not None]

    def values(key: str) -> dict[Position, float]:
        return {(Place.of(entry["name"]).kind, entry["layer"]): entry[key] for entry in entries}

    means = "The mean square of what each weight is multiplied by. Blank cells have no data."
    spread = "100 if the energy is spread evenly over a tensor's columns, and 0 if it is in one."
    return [
        HeatMap("Mean importance", means, "layer", values("importance")),
        HeatMap("Entropy, %", spread, "layer", values("entropy"), log=False),
    ]


def by_layer(values: Mapping[str, Any]) -> dict[Position, Any]:
    """From tensors' names to their kinds and layers. Those outside the layers are left out."""
    places = {Place.of(name): values[name] for name in in_model_order(values)}
    return {(p.stack + p.kind, p.layer): v for p, v in places.items() if p.layer is not None}


def type_map(types: Mapping[str, tuple[str, float]]) -> HeatMap:
    """From each tensor's type and its bits per weight."""
    placed = by_layer(types)
    values = {position: bits for position, (_, bits) in placed.items()}
    chart = HeatMap("Types", "Each tensor's type, and its bits per weight.", "layer", values)
    # Types of equal bits must look different, so the colours go by rank.
    ranked = sorted(dict(placed.values()).items(), key=lambda pair: (pair[1], pair[0]))
    cells = {
        name: Cell(colour, f"{name} ({bits:.2f})")
        for (name, bits), colour in zip(ranked, _colours(len(ranked)), strict=True)
    }
    chart.cells = {position: cells[name] for position, (name, _) in placed.items()}
    chart.legend = {cell.text: cell.colour for cell in cells.values()}
    return chart


def expert_map(matrix: Imatrix) -> HeatMap:
    layers = expert_rows(matrix)
    # A layer with two sets of experts has two rows, which need two labels.
    several = len({name for name, _ in layers}) < len(layers)
    values: dict[Position, float] = {}
    balances = {}
    for (name, experts), counts in layers.items():
        row = f"{name} ({experts})" if several else name
        values |= {(row, i): count for i, count in enumerate(counts[:MAX_COLUMNS].tolist())}
        balances[row] = Balance.of(counts.astype(float))
    # The scale begins where the two colours of warning end.
    scaled = {position: max(count, RARE_ROWS) for position, count in values.items()}
    chart = HeatMap("Experts", "The rows of input that each expert saw.", "expert", scaled)
    for position, count in values.items():
        if count < RARE_ROWS:
            chart.cells[position] = Cell(_RARE if count else _UNSEEN, figure(count))
    chart.legend = {"never seen": _UNSEEN, f"under {RARE_ROWS}": _RARE} | chart.legend
    _mark(chart, balances)
    return chart


def head_maps(matrix: Imatrix) -> list[HeatMap]:
    """One for each kind of weight, beginning with that which takes the heads' results."""
    maps: dict[tuple[str, str], dict[str, Balance]] = {}
    labels = layer_labels(matrix)
    for name, found in of_heads(matrix).items():
        entry = matrix[name]
        unit = "head" if found else "block"
        balance = found
        if balance is None and entry.squares.size % _BLOCK == 0:
            balance = Balance.of(entry.importance.reshape(-1, _BLOCK).mean(axis=1))
        if balance and name in labels:
            maps.setdefault((Place.of(name).kind, unit), {})[f"layer {labels[name]}"] = balance
    notes = {
        "head": "Each head's mean importance over the median of its layer.",
        "block": f"The mean importance of each block of {_BLOCK} columns over the median of its "
        "layer. This file does not record the number of heads, so blocks stand in until "
        "imatrix convert -m MODEL adds it.",
    }
    charts = []
    for kind, unit in sorted(maps, key=lambda key: key[0] in PER_HEAD):
        balances = maps[kind, unit]
        values: dict[Position, float] = {}
        for row, balance in balances.items():
            values |= {(row, i): share for i, share in enumerate(balance.shares[:MAX_COLUMNS])}
        charts.append(HeatMap(f"Attention heads: {kind}", notes[unit], unit, values))
        _mark(charts[-1], balances)
    return charts


def _mark(chart: HeatMap, balances: Mapping[str, Balance]) -> None:
    """Points out the dead and the dominant, and leaves the cells their colours."""
    for row, balance in balances.items():
        for mark, columns in (("dead", balance.dead), ("dominant", balance.dominant)):
            for column in columns:
                if cell := chart.cells.get((row, column)):
                    chart.cells[row, column] = cell._replace(mark=mark)
    chart.marks = {
        "dead": f"dead: under {DEAD:.0%} of its layer's median",
        "dominant": f"dominant: over {DOMINANT} times that",
    }


def strongest_columns(matrix: Imatrix) -> Bars:
    found: dict[tuple[object, ...], tuple[float, list[str], str]] = {}
    for name in in_model_order(matrix):
        entry = matrix[name]
        place = Place.of(name)
        row, column = divmod(int(entry.squares.argmax()), entry.columns)
        share = float(entry.squares[row, column] / entry.squares.sum())
        if 0 < share <= 1:
            where = f"column {column}"
            if entry.matrices > 1:
                where = f"{'head' if entry.per_head else 'expert'} {row}, {where}"
            # Tensors that share their input, as q, k and v do, share a bar.
            key = place.stack, place.layer, row, column, round(share, 6)
            names = found.setdefault(key, (share, [], where))[1]
            names.append(place.kind if names else name.removesuffix(".weight"))
    top = sorted(found.values(), key=lambda bar: -bar[0])[:STRONGEST]
    bars = [(share, ", ".join(names[:3]), where) for share, names, where in top]
    note = "The share of a tensor's input energy in its top column."
    return Bars("Strongest columns", note, bars)


def _colours(count: int) -> list[str]:
    """In even steps from dark to light."""
    steps = np.linspace(0, len(_VIRIDIS) - 1, count)
    parts = [np.interp(steps, range(len(_VIRIDIS)), part) for part in _VIRIDIS.T]
    return [f"#{bytes(shade).hex()}" for shade in np.transpose(parts).astype(int).tolist()]
