"""Estimates and the time left, by a clock that the tests set."""

from pathlib import Path

import pytest

import imatrix
from imatrix import progress
from imatrix.options.engine import EngineOptions
from imatrix.options.run import Launch
from imatrix.progress import Progress
from imatrix.workers.process import Remote
from imatrix.workflows.release import rates, timetable
from imatrix.workflows.release.batches import Batch
from imatrix.workflows.release.timetable import Timetable
from tests.release.test_run import tiny
from tests.support.vulkan import vulkan  # noqa: F401


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timetable, "time", clock)
    monkeypatch.setattr(progress, "time", clock)
    return clock


@pytest.mark.parametrize(("resumed", "left"), [(False, 1200), (True, 600)])
def test_a_step_that_took_twice_its_estimate_doubles_the_rest(clock, resumed, left):
    table = Timetable({("collect", "a"): 600, ("refine", "b"): 600})
    with table.doing("collect", ["a"], resumed):
        clock.now += 1200
    assert table.seconds_waiting() == pytest.approx(left, rel=0.03)
    assert table.spent == {"collect": 1200}


def test_a_bar_shows_the_whole_and_is_believed_once_it_has_run_for_long(clock, capsys):
    table = Timetable({("refine", "a"): 1200, ("evaluate", "a"): 600})
    with table.doing("refine", ["a"]):
        with Progress(True, "Reading", 2) as bar:
            bar.advance()
            clock.now += 1
            bar.advance()
        with Progress(True, "Refining", 5) as bar:
            bar.advance()
            clock.now += 600
            bar.advance()
    with Progress(True, "Other", 1) as bar:
        bar.advance()
    reading, refining, other = capsys.readouterr().err.splitlines()
    assert "about 30 min left in all" in reading and "about 40 min left in all" in refining
    assert "left" not in other


@pytest.mark.parametrize(
    ("cores", "expected"),
    [([1, 1], ["ad", "bc"]), ([3, 1], ["abd", "c"]), ([64, 1], ["abcd"]), ([1] * 5, list("abcd"))],
)
def test_nodes_get_shares_that_end_together(cores, expected):
    shares = Batch(dict.fromkeys(map(Path, "abcd"))).divided([5, 4, 3, 2], cores)
    assert ["".join(map(str, share.requests)) for share in shares] == expected


def test_the_estimate_follows_the_text_and_a_second_refined_file_costs_less(tmp_path, monkeypatch):
    def estimate(types, chunks):
        options = {"ctx_size": 64, "chunks": chunks, "test_chunks": 2, "refine": True}
        result = imatrix.release(model, tmp_path / "out", types, dry_run=True, **options)
        return result.schedule.estimated_seconds

    only_products = rates.TypeRates(1e-9, 1e-9, 0, 0)
    known = rates.Rates(0, 0, dict.fromkeys(["Q4_K", "IQ3_XXS"], only_products), 0, None, 0)
    monkeypatch.setattr(rates, "measured", lambda *arguments: known)
    model = tiny(tmp_path / "Tiny.gguf")
    one = estimate("Q4_0", 4)
    two = estimate(["Q4_0", "Q5_0"], 40)
    assert two["collect"] == pytest.approx(10 * one["collect"])
    assert 10 * one["refine"] < two["refine"] < 19 * one["refine"]
    assert two["evaluate"] == pytest.approx(1.5 * one["evaluate"])


def test_rates_are_measured_once_and_leave_no_file(tmp_path):
    found = rates.measured("a build", Launch(), 1, None, tmp_path)
    assert found.types["IQ3_XXS"].encoding > found.types["Q8_0"].encoding
    assert found.device_product is None and found.written_byte > 0
    assert rates.measured("a build", Launch(), 1, None, tmp_path) == found
    assert not list(tmp_path.iterdir())


def test_a_device_is_timed(vulkan):  # noqa: F811
    with Remote("imatrix.workflows.release.stopwatch:Stopwatch", Launch(llama_cpp=vulkan)) as watch:
        product, _ = watch.call(lambda it: it.on_device(EngineOptions(device="Vulkan0")))
    assert product > 0
