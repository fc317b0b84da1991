"""Models' sizes against their errors, as a static SVG for a page or a model card."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from imatrix.report import label_layout
from imatrix.report.page import render
from imatrix.report.text import decimal, printable
from imatrix.units import byte_size, parse_size

_LONGEST_LABEL = 44
_MOST_LABELS = 100
_COLOURS = ("#d0104c", "#e8a33d", "#1f6fb2")


class Point(NamedTuple):
    label: str
    bytes: int
    value: float
    error: float = 0
    series: str = "Model"
    """What the legend calls it. A chart has at most three."""


class _Dot(NamedTuple):
    text: str
    colour: str
    x: float
    y: float
    low: float
    high: float


class _Axis(NamedTuple):
    low: float
    high: float
    log: bool
    ticks: list[float]

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        scale = math.log if self.log else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def marks(self, length: int) -> list[tuple[str, float]]:
        return [(decimal(tick, 9), length * self.share(tick)) for tick in self.ticks]


class Scatter(NamedTuple):
    """Lower values are better."""

    points: Sequence[Point]
    measure: str
    note: str
    title: str = "Size against error"

    def svg(self, caption: str = "", outer_width: int = 820) -> str:
        """The picture has a white ground, so it can lie on a dark page."""
        unit = byte_size(max((point.bytes for point in self.points), default=0)).split()[1]
        per = parse_size(f"1{unit}")
        across = _linear([point.bytes / per for point in self.points] or [0], outer_width // 80)
        up = _vertical(self.points)
        heading = textwrap.wrap(printable(caption), outer_width // 8, max_lines=4, placeholder=" …")
        left = 26 + 7 * max(len(text) for text, _ in up.marks(1))
        series = list(dict.fromkeys(point.series for point in self.points))
        colours = dict(zip(series, itertools.cycle(_COLOURS[-len(series) :])))
        top = 29 + 17 * (len(heading) + len(series))
        width = outer_width - left - 16
        height = max(440, 16 * min(len(self.points), _MOST_LABELS))

        def spot(point: Point, errors: int = 0) -> label_layout.Spot:
            value = point.value + errors * point.error
            return width * across.share(point.bytes / per), height * (1 - up.share(value))

        best = frontier(self.points)
        corners = [spot(point) for point in best]
        bars = [(spot(point, -1), spot(point, 1)) for point in self.points]
        dots = []
        for point, (low, high) in zip(self.points, bars, strict=True):
            text = f"{point.label}: {byte_size(point.bytes)}, {self.measure} {decimal(point.value)}"
            dots.append(_Dot(text, colours[point.series], *spot(point), low[1], high[1]))
        labelled = sorted(self.points, key=lambda point: point not in best)[:_MOST_LABELS]
        texts = [(_shortened(printable(point.label)), spot(point)) for point in labelled]
        return render(
            "scatter.html",
            size=(outer_width, top + height + 48),
            left=left,
            top=top,
            width=width,
            height=height,
            heading=heading,
            colours=colours,
            unit=unit,
            measure=self.measure,
            across=across.marks(width),
            up=up.marks(height),
            corners=corners,
            dots=dots,
            labels=label_layout.place(texts, [*bars, *itertools.pairwise(corners)], width, height),
        )


def frontier(points: Sequence[Point]) -> list[Point]:
    """The points, from the smallest up, that no other beats without being larger."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.bytes, point.value)):
        if not best or point.value < best[-1].value:
            best.append(point)
    return best


def _linear(values: Sequence[float], steps: int = 9) -> _Axis:
    margin = 0.1 * (max(values) - min(values) or max(values) or 1)
    low = max(0, min(values) - margin)
    high = max(values) + margin
    power = 10.0 ** math.floor(math.log10((high - low) / steps))
    step = next(power * m for m in (1, 2, 5, 10) if (high - low) / (power * m) <= steps)
    ticks = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return _Axis(low, high, False, ticks)


def _vertical(points: Sequence[Point]) -> _Axis:
    """Logarithmic where the values span a factor of ten. One that is next to 0 lies on its edge."""
    most = max([0, *(point.value + point.error for point in points)])
    least = min((point.value for point in points if point.value > 1e-5 * most), default=most)
    if not 0 < 10 * least < most:
        return _linear([0, most])
    low = least / 1.6
    high = most * 1.4
    steps = (1, 2, 5) if high / low < 2e4 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [step * 10.0**power for power in powers for step in steps]
    return _Axis(low, high, True, [tick for tick in ticks if low <= tick <= high])


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
