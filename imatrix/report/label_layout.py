"""Puts each point's label as near to it as it can go without covering anything."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.cells import cell_len

Spot = tuple[float, float]

_GLYPH = 7.4  # Pixels: wider than a character of any common monospaced font at 12 pixels.
_HEIGHT = 16
_CLEAR = 6  # Pixels around a point that no label enters.
_NEAR = 11  # A label that is further from its point gets a line to it.
_TRIED = 2000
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

    points = np.reshape([point for _, point in texts], (-1, 2))
    labels = []
    # The most crowded choose first.
    for text, point in sorted(texts, key=lambda a: -sum(math.dist(a[1], b) < 60 for _, b in texts)):
        span = min(math.ceil(_GLYPH * cell_len(text)) + 4, width)
        sums = np.pad(costs.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
        strips = sums[_HEIGHT::2] - sums[:-_HEIGHT:2]
        covered = strips[:, span::2] - strips[:, :-span:2]  # By a label at every second pixel.
        free = covered < _TAKEN
        if not free.any():
            continue
        corners = 2 * np.argwhere(free)[:, ::-1]
        gaps = np.linalg.norm(_nearest(point, corners, span) - point, axis=1)
        tried = gaps.argsort(kind="stable")[:_TRIED]
        corners = corners[tried]
        gaps = gaps[tried]
        ends = _nearest(point, corners, span)
        total = gaps + covered[free][tried]
        # Among equals, one that is level with the point and to its right reads best.
        total += 0.1 * abs(corners[:, 1] + _HEIGHT / 2 - point[1]) + 2 * (corners[:, 0] < point[0])
        # A label is misread if another point is nearer to it, or if its line runs over something.
        others = points[:, None]
        closest = np.linalg.norm(_nearest(others, corners, span) - others, axis=2).min(axis=0)
        total += 20 * (closest < np.minimum(gaps - 1, 2 * _NEAR))
        xs, ys = np.linspace(point, ends, 20).astype(int).T
        total += gaps * (costs[ys.clip(0, height - 1), xs.clip(0, width - 1)] >= _TAKEN).mean(1) * 3
        best = total.argmin()
        left, top = corners[best].tolist()
        costs[top : top + _HEIGHT, left : left + span] = _TAKEN
        leader = tuple(ends[best].tolist()) if gaps[best] > _NEAR else None
        if leader:
            draw(point, leader)
        labels.append(Label(text, point, left + 2, top + _HEIGHT // 2, span - 4, leader))
    return labels


def _nearest(point: ArrayLike, corners: NDArray[np.intp], span: int) -> NDArray[np.float64]:
    """For a label at each top left corner, the spot on its text that is nearest to the point."""
    return np.asarray(np.clip(point, np.add(corners, (0, 4)), np.add(corners, (span, 12))), float)
