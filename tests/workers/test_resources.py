import dataclasses
import math
import random

import pytest
from hypothesis import given, strategies as st

from imatrix.errors import OptionError
from imatrix.units import parse_size
from imatrix.workers.machine import Machine
from imatrix.workers.resources import Needs, Share, share, wanted_workers

GB = 1 << 30
LARGE = Needs(
    weights=100 * GB, total=GB, caller=GB // 10, worker=GB, window=2 * GB, window_per_worker=0
)


@pytest.mark.parametrize(
    ("cores", "chunks", "workers"),
    [
        (1, None, 1),
        (2, None, 2),
        (2, 1, 1),
        (12, None, 12),
        (64, None, 16),
        (64, 5, 5),
        (24, 100, 12),
    ],
)
def test_workers_follow_the_cores_and_the_work(cores, chunks, workers):
    assert wanted_workers(cores, chunks) == workers


def test_less_memory_means_fewer_workers_with_more_threads():
    assert share(Machine(64, 256 * GB), LARGE, 16, False) == Share(16, 4)
    assert share(Machine(64, 120 * GB), LARGE, 16, False) == Share(4, 16)


def test_a_model_that_does_not_fit_is_streamed():
    room = 64 * GB - LARGE.caller - 3 * GB - 16 * GB
    assert share(Machine(64, 64 * GB), LARGE, 16, False) == Share(16, 4, room)


def test_fixed_windows_keep_their_size_on_any_machine():
    needs = dataclasses.replace(LARGE, fixed_windows=True, window_per_worker=GB)
    assert share(Machine(64, 999 * GB), needs, 16, False) == Share(16, 4, 2 * GB)
    assert share(Machine(64, 9 * GB), needs, 16, False) == Share(2, 32, 2 * GB)


@given(st.integers(1, 128), st.integers(1, 300 * GB), st.booleans(), st.booleans())
def test_a_plan_fits_or_the_refusal_names_a_budget_that_does(cores, memory, insist, fixed):
    asked = dataclasses.replace(LARGE, fixed_windows=fixed), wanted_workers(cores, None), insist
    try:
        found = share(Machine(cores, memory), *asked)
    except OptionError as refusal:
        least = parse_size(str(refusal).split()[-1].rstrip("."))
        assert least > memory
        found, memory = share(Machine(cores, least), *asked), least
        with pytest.raises(OptionError):
            share(Machine(cores, least - GB), *asked)
    assert 0.9 * cores <= found.workers * found.threads <= cores
    assert (found.room or LARGE.weights) + found.workers * LARGE.worker < memory


def test_more_memory_never_makes_a_run_on_the_cpu_slower():
    """A thread costs its worker 2% in waiting. Streaming costs 25%, and 10 MiB for each cut."""
    draw = random.Random(0)
    for _ in range(100):
        cores = draw.choice([2, 8, 16, 24, 64, 128])
        weights = draw.randint(GB, 200 * GB)
        total = weights // draw.choice([100, 1000])
        needs = Needs(weights, total, GB // 10, GB // 2, weights // 100, total // 50)
        budgets = range(needs.streamed(1), needs.resident(17), weights // 100)
        times = []
        for memory in budgets:
            found = share(Machine(cores, memory), needs, wanted_workers(cores, None), False)
            times.append(1 + 0.02 * (cores / found.workers - 1))
            if found.room:
                times[-1] *= 1.25 + (math.ceil(weights / found.room) - 1) * (10 << 20) / weights
        assert times == sorted(times, reverse=True), (cores, needs)
