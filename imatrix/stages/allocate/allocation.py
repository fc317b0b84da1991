"""Picks one option for each item, so that the costs are least within a budget of bytes or time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FILL = 0.99
_STEPS = 1 << 14  # Into which the budget is cut.
_NOISE = 0.03  # A share of the divergence that an evaluation can hardly show.
_FELT = 0.05  # A share of the time that a reader notices.
_PRICES = (0.4, 0.15, 0.05)  # Shares of the divergence, for the same share of the time.
_HALVINGS = 12
_DEAREST = 1e6


class Option(NamedTuple):
    nbytes: int
    cost: float
    type: str
    time: float = 0.0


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


def allocate_briskly(items: Sequence[Sequence[Option]], budget: int, wanted: int) -> list[Option]:
    """As `allocate`, unless a choice that is clearly faster costs next to nothing more."""
    best = allocate(items, budget, wanted)
    nbytes, cost, time = _totals(best)
    if not (0 < cost < math.inf and time):
        return best
    for price in _PRICES:
        chosen = _at_price(items, budget, wanted, price * cost / time)
        its_bytes, its_cost, its_time = _totals(chosen)
        if its_time > (1 - _FELT) * time:
            break
        if its_cost <= (1 + _NOISE) * cost and its_bytes >= min(nbytes, wanted):
            return chosen
    return best


def fastest(items: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    free = [[option._replace(cost=0) for option in options] for options in items]
    return _originals(items, _at_price(free, budget, 0, 1))


def allocate_in_time(
    items: Sequence[Sequence[Option]], budget: int, wanted: int, limit: float
) -> list[Option]:
    """As `allocate`, within a limit of time too, which `fastest` must keep.

    Time gets the lowest price at which the limit is kept. What is then left of both goes to the
    best of the changes that still fit.
    """
    best = allocate(items, budget, wanted)
    _, cost, time = _totals(best)
    if time <= limit:
        return best
    best = fastest(items, budget)
    cheap = (cost or _totals(best)[1]) / time / _DEAREST
    dear = _totals(best)[1] / time * _DEAREST
    for _ in range(_HALVINGS):
        price = math.sqrt(cheap * dear)
        chosen = _at_price(items, budget, 0, price)
        if _totals(chosen)[2] > limit:
            cheap = price
            continue
        dear = price
        best = min(best, chosen, key=lambda its: _totals(its)[1])
    return _filled(items, best, budget, limit)


def _totals(chosen: Sequence[Option]) -> tuple[int, float, float]:
    return sum(o.nbytes for o in chosen), sum(o.cost for o in chosen), sum(o.time for o in chosen)


def _at_price(
    items: Sequence[Sequence[Option]], budget: int, wanted: int, price: float
) -> list[Option]:
    priced = [[o._replace(cost=o.cost + price * o.time) for o in options] for options in items]
    return _originals(items, allocate(priced, budget, wanted))


def _originals(items: Sequence[Sequence[Option]], chosen: Sequence[Option]) -> list[Option]:
    return [
        next(option for option in options if option.type == pick.type)
        for options, pick in zip(items, chosen, strict=True)
    ]


def _worthwhile(options: Sequence[Option]) -> list[Option]:
    """By size, without those that cost no less than a smaller one."""
    menu: list[Option] = []
    for option in sorted(options):
        if not menu or option.cost < menu[-1].cost:
            menu.append(option)
    return menu


def _filled(
    menus: Sequence[Sequence[Option]], chosen: list[Option], budget: int, limit: float = math.inf
) -> list[Option]:
    nbytes, _, time = _totals(chosen)
    left = budget - nbytes
    time_left = limit - time
    while changes := [
        ((now.cost - option.cost) / max(option.nbytes - now.nbytes, 1), index, option)
        for index, (menu, now) in enumerate(zip(menus, chosen, strict=True))
        for option in menu
        if option.cost < now.cost
        and option.nbytes - now.nbytes <= left
        and option.time - now.time <= time_left
    ]:
        _, index, option = max(changes)
        left -= option.nbytes - chosen[index].nbytes
        time_left -= option.time - chosen[index].time
        chosen[index] = option
    return chosen
