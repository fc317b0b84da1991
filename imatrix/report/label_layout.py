"""Puts each point's label as near to it as it can go without covering anything."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len

Spot = tuple[float, float]

_GLYPH = 7.4  # Pixels: wider than a character of any common monospaced font at 12 pixels.
_HEIGHT = 16
_CLEAR = 6  # Pixels around a point that no label enters.
_NEAR = 11  # A label that is further from its point gets a line to it.
_TAKEN = 10**6  # The cost of covering a pixel of a point or a label. One of a line costs 1.


class Label(NamedTuple):
    text: str
    point: Spot
    left: int
    middle: int
    length: int
    leader: Spot | None
    """Where a line from the point meets the label, if it needs one."""


def place(
    texts: Sequence[tuple[str, Spot]], lines: Sequence[tuple[Spot, Spot]], width: int, height: int
) -> list[Label]:
    """Those that there is room for. They avoid the lines where that takes them little further."""
    costs = np.zeros((height, width), np.int64)

    def draw(start: Spot, end: Spot) -> None:
        xs, ys = np.linspace(start, end, int(math.dist(start, end)) + 2).astype(int).T
        costs[ys.clip(0, height - 1), xs.clip(0, width - 1)] += 1

    for line in lines:
        draw(*line)
    for column, row in (map(round, point) for _, point in texts):
        rows = slice(max(0, row - _CLEAR), row + _CLEAR)
        costs[rows, max(0, column - _CLEAR) : column + _CLEAR] = _TAKEN

    labels = []
    # The most crowded choose first.
    for text, point in sorted(texts, key=lambda a: -sum(math.dist(a[1], b) < 60 for _, b in texts)):
        x, y = point
        span = min(math.ceil(_GLYPH * cell_len(text)) + 4, width)
        sums = np.pad(costs.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
        strips = sums[_HEIGHT:] - sums[:-_HEIGHT]
        covered = strips[:, span:] - strips[:, :-span]  # By a label with its corner at each pixel.
        tops, lefts = np.indices(covered.shape, sparse=True)
        ends = np.clip(x, lefts, lefts + span), np.clip(y, tops + 4, tops + _HEIGHT - 4)
        gaps = np.hypot(ends[0] - x, ends[1] - y)
        # Among equals, one that is level with the point and to its right reads best.
        total = covered + gaps + 0.1 * abs(tops + _HEIGHT / 2 - y) + 2 * (lefts < x)
        top, left = divmod(int(total.argmin()), total.shape[1])
        if covered[top, left] >= _TAKEN:
            continue
        costs[top : top + _HEIGHT, left : left + span] = _TAKEN
        leader = None
        if gaps[top, left] > _NEAR:
            leader = float(ends[0][0, left]), float(ends[1][top, 0])
            draw(point, leader)
        labels.append(Label(text, point, left + 2, top + _HEIGHT // 2, span - 4, leader))
    return labels
