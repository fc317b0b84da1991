import itertools

import pytest
from hypothesis import given, strategies as st

from imatrix.stages.allocate.allocation import (
    Option,
    allocate,
    allocate_briskly,
    allocate_in_time,
    fastest,
    least_bytes,
)

OPTIONS = st.builds(Option, st.integers(1, 60), st.integers(0, 50), st.sampled_from("abc"))
ITEMS = st.lists(st.lists(OPTIONS, min_size=1, max_size=4), min_size=1, max_size=5)
TIMED = st.tuples(st.integers(1, 60), st.integers(0, 50), st.integers(1, 30))
MENUS = st.lists(TIMED, min_size=1, max_size=4).map(
    lambda rows: [Option(size, cost, str(n), time) for n, (size, cost, time) in enumerate(rows)]
)


def time_of(chosen):
    return sum(option.time for option in chosen)


def totals(chosen):
    return sum(option.nbytes for option in chosen), sum(option.cost for option in chosen)


@given(ITEMS, st.integers(0, 200))
def test_no_choice_that_fits_costs_less(items, room):
    budget = least_bytes(items) + room
    chosen = allocate(items, budget)
    every = map(totals, itertools.product(*items))
    assert all(option in options for option, options in zip(chosen, items, strict=True))
    assert totals(chosen)[0] <= budget
    assert totals(chosen)[1] == min(cost for nbytes, cost in every if nbytes <= budget)


@given(ITEMS, st.integers(0, 200), st.integers(1000, 1 << 30))
def test_sizes_too_many_to_count_one_by_one_never_pass_the_budget(items, room, unit):
    items = [[o._replace(nbytes=o.nbytes * unit + o.cost) for o in options] for options in items]
    budget = least_bytes(items) + room * unit
    assert totals(allocate(items, budget, int(0.99 * budget)))[0] <= budget


def test_the_size_is_filled_where_that_costs_a_little_more():
    items = [
        [Option(100, 10, "small"), Option(150, 1, "large")],
        [Option(100, 10, "small"), Option(200, 2, "large")],
    ]
    assert totals(allocate(items, 301)) == (250, 11)
    assert totals(allocate(items, 301, 297)) == (300, 12)


@given(st.lists(MENUS, min_size=1, max_size=5), st.integers(0, 200), st.integers(0, 60))
def test_any_time_that_can_be_kept_is_kept(items, room, slack):
    budget = least_bytes(items) + room
    fitting = [each for each in itertools.product(*items) if totals(each)[0] <= budget]
    quickest = fastest(items, budget)
    assert time_of(quickest) == min(map(time_of, fitting))
    chosen = allocate_in_time(items, budget, 0, time_of(quickest) + slack)
    assert tuple(chosen) in fitting and time_of(chosen) <= time_of(quickest) + slack
    assert totals(chosen)[1] <= totals(quickest)[1]


def test_time_is_spent_where_it_gains_most():
    items = [[Option(1, gain, "quick", 1), Option(1, 0, "slow", 2)] for gain in (5, 40, 10, 20)]
    chosen = allocate_in_time(items, 4, 0, 6.5)
    assert [option.type for option in chosen] == ["quick", "slow", "quick", "slow"]


@pytest.mark.parametrize(
    ("cost", "time", "taken"), [(102, 70, "quick"), (110, 50, "best"), (100.1, 98, "best")]
)
def test_much_speed_is_not_paid_for_a_gain_within_the_noise(cost, time, taken):
    items = [[Option(10, 100, "best", 100), Option(10, cost, "quick", time)]]
    assert allocate_briskly(items, 10, 0)[0].type == taken
