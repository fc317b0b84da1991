"""Models' sizes against their errors, as a static SVG for a page or a model card."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from rich.cells import cell_len

from imatrix.report import label_layout
from imatrix.report.labels import visible

_WIDTH, _LEFT, _RIGHT, _BOTTOM = 900, 84, 16, 52
_FONT, _LINE = 12, 17
_GLYPH = 0.62 * _FONT  # Wider than a character of any common monospaced font.
_LONGEST_LABEL = 44
_MOST_LABELS = 100
_BEST, _OTHER, _INK, _FAINT = "#1f6fb2", "#d9822b", "#1f2933", "#5c6b7a"


class Point(NamedTuple):
    label: str
    bytes: int
    value: float
    error: float = 0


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


def decimal(value: float, digits: int = 4) -> str:
    """To so many significant digits, and never with an exponent."""
    return np.format_float_positional(value, digits, unique=False, fractional=False, trim="-")


def frontier(points: Sequence[Point]) -> list[Point]:
    """The points, from the smallest up, that no other beats without being larger."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.bytes, point.value)):
        if not best or point.value < best[-1].value:
            best.append(point)
    return best


def chart(points: Sequence[Point], measure: str, caption: str) -> str:
    """Lower values are better. The picture has a white ground, so it can lie on a dark page."""
    heading = textwrap.wrap(visible(caption), 125, max_lines=3, placeholder=" …")
    top = 16 + _LINE * len(heading)
    width, height = _WIDTH - _LEFT - _RIGHT, max(440, 16 * min(len(points), _MOST_LABELS))
    size = {"width": _WIDTH, "height": top + height + _BOTTOM}
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    _set(svg, **size, viewBox=f"0 0 {_WIDTH} {size['height']}", fill=_INK, font_size=_FONT)
    svg.set("font-family", "Helvetica, Arial, sans-serif")
    _add(svg, "title", f"Size against {measure}")
    _add(svg, "rect", **size, fill="white")
    for number, line in enumerate(heading, 1):
        _add(svg, "text", line, x=_LEFT, y=4 + _LINE * number, fill=_FAINT)
    plot = _add(svg, "g", transform=f"translate({_LEFT} {top})")
    if points:
        _plot(plot, points, measure, width, height)
    else:
        _add(plot, "text", "There is no quantized model to show.", y=2 * _LINE)
    return tostring(svg, encoding="unicode") + "\n"


def _plot(plot: Element, points: Sequence[Point], measure: str, width: int, height: int) -> None:
    unit, per = ("GB", 1e9) if max(point.bytes for point in points) >= 2e9 else ("MB", 1e6)
    across = _linear([point.bytes / per for point in points])
    up = _vertical(points)
    for tick in across.ticks:
        x = width * across.share(tick)
        _line(plot, (x, 0), (x, height), stroke="#e6eaee")
        _add(plot, "text", decimal(tick, 9), x=x, y=height + 18, text_anchor="middle", class_="x")
    for tick in up.ticks:
        y = height * (1 - up.share(tick))
        _line(plot, (0, y), (width, y), stroke="#e6eaee")
        _add(plot, "text", decimal(tick, 6), x=-8, y=y + 4, text_anchor="end", class_="y")
    _add(plot, "rect", width=width, height=height, fill="none", stroke="#b8c2cc")
    _add(plot, "text", f"Size, {unit}", x=width / 2, y=height + 40, text_anchor="middle")
    turned = {"transform": "rotate(-90)", "text_anchor": "middle"}
    _add(plot, "text", measure, x=-height / 2, y=18 - _LEFT, **turned)

    def spot(point: Point, shift: float = 0) -> label_layout.Spot:
        return width * across.share(point.bytes / per), height * (1 - up.share(point.value + shift))

    best = frontier(points)
    corners = " ".join("{:.1f},{:.1f}".format(*spot(point)) for point in best)
    _add(plot, "polyline", points=corners, fill="none", stroke=_BEST, class_="frontier")
    bars = [(spot(point, -point.error), spot(point, point.error)) for point in points]
    labelled = sorted(points, key=lambda point: point not in best)[:_MOST_LABELS]
    texts = [_shortened(point.label) for point in labelled]
    spots = [spot(point) for point in labelled]
    sizes = [(_GLYPH * cell_len(text) + 4, _FONT + 4.0) for text in texts]
    lines = [*bars, *itertools.pairwise(map(spot, best))]
    boxes = label_layout.place(spots, sizes, lines, (width, height))
    for text, start, box in zip(texts, spots, boxes, strict=True):
        if box and box.leader:
            _line(plot, start, box.leader, stroke="#9aa5b1", stroke_width=0.7)
        if box:
            # Its length is fixed, so that no font can make it run into the next.
            font = {"font_family": "monospace", "textLength": _GLYPH * cell_len(text)}
            _add(plot, "text", text, x=box.left + 2, y=box.top + _FONT, class_="label", **font)
    for point, bar in zip(points, bars, strict=True):
        (x, y), colour = spot(point), _BEST if point in best else _OTHER
        _line(plot, *bar, stroke=colour)
        dot = _add(plot, "circle", cx=x, cy=y, r=4, fill=colour, stroke="white")
        figures = f"{decimal(point.bytes / per)} {unit}, {measure} {decimal(point.value)}"
        _add(dot, "title", f"{point.label}: {figures}")


def _linear(values: Sequence[float]) -> _Axis:
    margin = 0.1 * (max(values) - min(values) or max(values) or 1)
    low, high = max(0, min(values) - margin), max(values) + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 9))
    step = next(power * m for m in (1, 2, 5, 10) if (high - low) / (power * m) <= 9)
    ticks = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return _Axis(low, high, False, ticks)


def _vertical(points: Sequence[Point]) -> _Axis:
    """Logarithmic where the values span a factor of ten. One that is next to 0 lies on its edge."""
    most = max(0, *(point.value + point.error for point in points))
    least = min((point.value for point in points if point.value > 1e-5 * most), default=most)
    if not 0 < 10 * least < most:
        return _linear([0, most])
    low, high = least / 1.6, most * 1.4
    steps = (1, 2, 5) if high / low < 2e4 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [step * 10.0**power for power in powers for step in steps]
    return _Axis(low, high, True, [tick for tick in ticks if low <= tick <= high])


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"


def _line(
    parent: Element, start: label_layout.Spot, end: label_layout.Spot, **style: object
) -> None:
    _add(parent, "line", None, x1=start[0], y1=start[1], x2=end[0], y2=end[1], **style)


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    element = SubElement(parent, tag)
    element.text = text and visible(text)
    _set(element, **attributes)
    return element


def _set(element: Element, **attributes: object) -> None:
    for name, value in attributes.items():
        written = f"{value:.1f}" if isinstance(value, float) else str(value)
        element.set(name.strip("_").replace("_", "-"), written)
