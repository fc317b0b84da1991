import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from hypothesis import given, settings, strategies as st

from imatrix.errors import EngineError, TextError
from imatrix.workers.group import WorkerGroup, WorkerLost
from imatrix.workers.messages import Call
from imatrix.workers.process import Remote


class Fake:
    """Squares numbers, until its machine goes away after `life` calls."""

    def __init__(self, life=10**9, delay=0.0, machine="a"):
        self.life, self.delay, self.machine = life, delay, machine
        self.calls, self.closed, self._thread = [], False, ThreadPoolExecutor(1)

    def submit(self, request):
        assert not self.closed
        method, args, _ = vars(Call.of(request)).values()
        self.calls.append((method, *args))
        return self._thread.submit(self._answer, len(self.calls), *args)

    def close(self):
        self.closed = True

    def _answer(self, count, number):
        time.sleep(self.delay)
        if count > self.life:
            raise WorkerLost(f"Machine {self.machine} is lost.")
        if number < 0:
            raise EngineError("negative")
        return number * number


class Stuck(Fake):
    def submit(self, request):
        return Future()


def run(worker, task):
    return worker.run(task)


class Labeller:
    def run(self, number):
        return f"#{number}"


def until_failure(results, kind, match):
    seen = []
    with pytest.raises(kind, match=match):
        seen.extend(results)
    return seen


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.sampled_from([0, 0.001, 0.004])), max_size=4),
    st.integers(0, 4),
    st.integers(0, 20),
)
def test_each_task_counts_once_and_in_order_whoever_is_slow_or_lost(mortals, place, count):
    workers = [Fake(life, delay) for life, delay in mortals]
    workers.insert(place, Fake(delay=0.001))
    assert list(WorkerGroup(workers).map(run, range(count))) == [n * n for n in range(count)]


def test_a_machine_is_mourned_once_for_all_its_workers(caplog):
    lost = [Fake(0), Fake(0)]
    assert list(WorkerGroup([*lost, Fake()]).map(run, range(5))) == [0, 1, 4, 9, 16]
    assert caplog.text.count("Machine a is lost") == 1
    assert all(worker.closed for worker in lost)


def test_finished_results_are_given_before_the_last_loss_is_raised():
    results = WorkerGroup([Fake(1, delay=0.05), Fake(1)]).map(run, range(9))
    assert until_failure(results, EngineError, "a is lost. No worker is left") == [0, 1]


def test_a_failed_task_is_raised_in_its_turn_and_no_more_are_made():
    tasks = iter([2, -1, 3, 4, 5, 6])
    results = WorkerGroup([Fake(delay=0.2), Fake()]).map(run, tasks)
    assert until_failure(results, EngineError, "negative") == [4]
    assert list(tasks) == [3, 4, 5, 6]


def test_a_failure_is_not_hidden_by_a_loss_before_it():
    results = WorkerGroup([Fake(0, delay=0.05), Fake()]).map(run, [2, -1])
    assert until_failure(results, EngineError, "negative") == []


def test_a_failure_to_make_a_task_follows_the_earlier_results():
    def tasks():
        yield from (2, 3)
        raise TextError("bad record")

    results = WorkerGroup([Fake(delay=0.02) for _ in range(3)]).map(run, tasks())
    assert until_failure(results, TextError, "bad record") == [4, 9]


def test_few_results_wait_behind_a_slow_task():
    tasks = iter(range(100))
    assert next(WorkerGroup([Fake(delay=0.2), Fake()]).map(run, tasks)) == 0
    assert next(tasks) <= 4


def test_making_a_task_may_itself_lose_the_idle_worker():
    group = WorkerGroup([Fake(delay=0.005), Fake(2), Fake(3)])
    tasks = (group.call(Call("run", (n,), {})) for n in range(8))
    assert list(group.map(run, tasks)) == [n**4 for n in range(8)]


def test_an_abandoned_map_leaves_nothing_in_the_next():
    group = WorkerGroup([Fake(), Fake(delay=0.05)])
    assert next(group.map(run, [1, 7, 8])) == 1
    assert list(group.map(run, [2, 3])) == [4, 9]


def test_whoever_takes_over_a_call_is_prepared_first():
    workers = [Fake(1), Fake(0), Fake()]
    group = WorkerGroup(workers)
    prepare = Call("prepare", (0,), {})
    assert [group.call(Call("run", (n,), {}), prepare) for n in (2, 3, 4)] == [4, 9, 16]
    assert workers[2].calls == [("prepare", 0), ("run", 3), ("run", 4)]


def test_calling_each_keeps_the_named_survivors():
    lost, first, spare, second = workers = [Fake(0), Fake(delay=0.02), Fake(), Fake()]
    group = WorkerGroup(workers)
    assert group.each(run, {lost: 1, first: 2, second: 3}) == [4, 9]
    assert group.workers == [first, second]
    assert spare.closed and not spare.calls


def test_a_failed_load_does_not_wait_for_the_others():
    stuck, failing = Stuck(), Fake()
    with pytest.raises(EngineError, match="negative"):
        WorkerGroup([stuck, failing]).each(run, {stuck: 1, failing: -1})


def test_losing_everybody_is_an_error_that_names_the_loss():
    with pytest.raises(EngineError, match="b is lost"):
        WorkerGroup([Fake(0, machine="b")]).call(lambda it: it.run(1))
    with pytest.raises(EngineError, match="b is lost"):
        WorkerGroup([worker := Fake(0, machine="b")]).each(run, {worker: 1})


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_real_process_that_dies_is_an_error_after_the_earlier_results():
    group = WorkerGroup([Remote(f"{__name__}:Labeller") for _ in range(2)])

    def tasks():
        yield from range(3)
        group.call(lambda it: it.run(0))  # On the idle one, which the next task goes to.
        os.kill(group._idle()[0].pid, signal.SIGKILL)
        yield from range(3, 9)

    try:
        seen = until_failure(group.map(run, tasks()), EngineError, "was killed")
    finally:
        group.close()
    assert seen == ["#0", "#1", "#2"]


def test_long_tasks_come_as_they_are_done_and_a_lost_one_is_done_again():
    lost = Fake(life=0)
    group = WorkerGroup([Stuck(), lost, Fake()])
    results = group.unordered(run, [1, 2, 3], waiting=lambda: None)
    assert [next(results), next(results)] == [9, 4]
    assert lost.closed


def test_a_long_task_fails_without_waiting_for_the_others():
    results = WorkerGroup([Stuck(), Fake()]).unordered(run, [1, 2, -1], waiting=lambda: None)
    assert until_failure(results, EngineError, "negative") == [4]
    results = WorkerGroup([Fake(life=1)]).unordered(run, [2, 3], waiting=lambda: None)
    assert until_failure(results, EngineError, "No worker is left") == [4]
