"""Puts each point's label as near to it as it can go without covering anything."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Spot = tuple[float, float]

_CELL = 2  # Pixels a side. A label takes whole cells, so that two can never overlap.
_CLEAR = 7  # Pixels around a point that no label enters.
_NEAR = 11  # A label that is further from its point gets a line to it.
_CROSSING = 3  # What covering a cell of a line costs, in pixels of distance.
_TRIED = 400


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float
    leader: Spot | None
    """Where a line from the point meets the box, if it needs one."""


def place(
    points: Sequence[Spot],
    sizes: Sequence[Spot],
    lines: Sequence[tuple[Spot, Spot]],
    area: Spot,
) -> list[Box | None]:
    """A box of each size within `area`, or None once that is full. It avoids lines if it can."""
    shape = int(area[1] // _CELL), int(area[0] // _CELL)
    taken, crossed = np.zeros(shape, bool), np.zeros(shape, bool)
    for x, y in points:
        taken[_cells(y - _CLEAR, y + _CLEAR), _cells(x - _CLEAR, x + _CLEAR)] = True
    for line in lines:
        crossed[_along(*line, shape)] = True

    def crowding(index: int) -> int:
        return sum(math.dist(points[index], other) < 60 for other in points)

    boxes: list[Box | None] = [None] * len(points)
    for index in sorted(range(len(points)), key=crowding, reverse=True):
        if box := _best(points[index], sizes[index], taken, crossed):
            boxes[index] = box
            rows = _cells(box.top, box.top + box.height)
            taken[rows, _cells(box.left, box.left + box.width)] = True
            if box.leader:
                crossed[_along(points[index], box.leader, shape)] = True
    return boxes


def _best(
    point: Spot, size: Spot, taken: NDArray[np.bool_], crossed: NDArray[np.bool_]
) -> Box | None:
    (x, y), (columns, rows) = point, (math.ceil(side / _CELL) for side in size)
    free = _covered(taken, rows, columns) == 0
    if not free.any():
        return None
    width, height = columns * _CELL, rows * _CELL
    tops, lefts = np.indices(free.shape) * _CELL
    ends = np.clip(x, lefts, lefts + width), np.clip(y, tops + height / 4, tops + height * 3 / 4)
    gaps = np.hypot(ends[0] - x, ends[1] - y)
    # Among equals, one that is level with the point and to its right reads best.
    costs = gaps + 0.1 * abs(tops + height / 2 - y) + 2 * (lefts < x)
    costs = np.where(free, costs + _CROSSING * _covered(crossed, rows, columns), np.inf).ravel()
    count = min(_TRIED, int(free.sum()))

    def box(at: int) -> Box:
        leader = float(ends[0].flat[at]), float(ends[1].flat[at])
        far = gaps.flat[at] > _NEAR
        return Box(int(lefts.flat[at]), int(tops.flat[at]), width, height, leader if far else None)

    def cost(at: int) -> float:
        leader = box(at).leader
        over = taken[_along(point, leader, taken.shape)][_CLEAR + 2 :].sum() if leader else 0
        return float(costs[at] + _CROSSING * over)

    return box(min(sorted(np.argpartition(costs, count - 1)[:count]), key=cost))


def _covered(grid: NDArray[np.bool_], rows: int, columns: int) -> NDArray[np.intp]:
    """For a box at each place, how many of the grid's marked cells lie under it."""
    sums = np.pad(grid.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
    strips = sums[rows:] - sums[:-rows]
    return np.asarray(strips[:, columns:] - strips[:, :-columns])


def _cells(start: float, stop: float) -> slice:
    return slice(max(0, math.floor(start / _CELL)), max(0, math.ceil(stop / _CELL)))


def _along(start: Spot, end: Spot, shape: tuple[int, ...]) -> tuple[NDArray[np.intp], ...]:
    """The cell under each pixel of a line."""
    xs, ys = (np.linspace(start, end, int(math.dist(start, end)) + 2) // _CELL).astype(np.intp).T
    return ys.clip(0, shape[0] - 1), xs.clip(0, shape[1] - 1)
