"""Picks one option for each item, so that the costs are least within a budget of bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FILL = 0.99
_STEPS = 1 << 14  # Into which the budget is cut.


class Option(NamedTuple):
    nbytes: int
    cost: float
    type: str


def least_bytes(items: Sequence[Sequence[Option]]) -> int:
    return sum(min(options).nbytes for options in items)


def allocate(items: Sequence[Sequence[Option]], budget: int, wanted: int = 0) -> list[Option]:
    """Takes at least `wanted` bytes where it can. The budget must be at least `least_bytes`.

    This is a knapsack problem. It is solved exactly for sizes that are rounded up to steps, and
    what that rounding leaves unused goes to the best of the changes that still fit.
    """
    menus = [_worthwhile(options) for options in items]
    least = least_bytes(menus)
    room = min(budget, sum(menu[-1].nbytes for menu in menus)) - least
    step = max(1, -(-room // _STEPS))
    steps = [[-(-(option.nbytes - menu[0].nbytes) // step) for option in menu] for menu in menus]
    best = np.full(room // step + 1, np.inf)  # For each exact size.
    best[0] = 0
    picks = np.zeros((len(menus), len(best)), np.uint8)
    for menu, sizes, pick in zip(menus, steps, picks, strict=True):
        before = best
        best = np.full(len(best), np.inf)
        for number, (option, size) in enumerate(zip(menu, sizes, strict=True)):
            if size < len(best):
                costs = before[: len(best) - size] + option.cost
                pick[size:][costs < best[size:]] = number
                np.minimum(costs, best[size:], out=best[size:])

    def ending_at(size: int) -> list[Option]:
        chosen = []
        for menu, sizes, pick in zip(menus[::-1], steps[::-1], picks[::-1], strict=True):
            chosen.append(menu[pick[size]])
            size -= sizes[pick[size]]
        return _filled(menus, chosen[::-1], budget)

    cheapest = ending_at(int(best.argmin()))
    full = max(0, -(-(wanted - least) // step) + len(menus))  # Each item may round up by a step.
    if sum(option.nbytes for option in cheapest) < wanted and np.isfinite(best[full:]).any():
        return ending_at(full + int(best[full:].argmin()))
    return cheapest


def _worthwhile(options: Sequence[Option]) -> list[Option]:
    """By size, without those that cost no less than a smaller one."""
    menu: list[Option] = []
    for option in sorted(options):
        if not menu or option.cost < menu[-1].cost:
            menu.append(option)
    return menu


def _filled(menus: Sequence[Sequence[Option]], chosen: list[Option], budget: int) -> list[Option]:
    left = budget - sum(option.nbytes for option in chosen)
    while changes := [
        ((now.cost - option.cost) / (option.nbytes - now.nbytes), index, option)
        for index, (menu, now) in enumerate(zip(menus, chosen, strict=True))
        for option in menu
        if 0 < option.nbytes - now.nbytes <= left
    ]:
        _, index, option = max(changes)
        left -= option.nbytes - chosen[index].nbytes
        chosen[index] = option
    return chosen
