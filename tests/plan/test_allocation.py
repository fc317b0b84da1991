import itertools

from hypothesis import given, strategies as st

from imatrix.stages.allocate.allocation import Option, allocate, least_bytes

OPTIONS = st.builds(Option, st.integers(1, 60), st.integers(0, 50), st.sampled_from("abc"))
ITEMS = st.lists(st.lists(OPTIONS, min_size=1, max_size=4), min_size=1, max_size=5)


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
