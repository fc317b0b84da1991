import logging
import re
import sys

import psutil
import pytest

import imatrix
from imatrix.formats.model import read_model
from imatrix.options.collect import CollectOptions
from imatrix.pipeline import drivers
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.messages import Purpose
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import ChunkStats
from imatrix.progress import Progress
from imatrix.store.keys import Key
from imatrix.store.workdir import WorkDir
from imatrix.text.chunks import Corpus
from imatrix.units import parse_size
from imatrix.workers.machine import Machine
from tests.support import random_models as models
from tests.support.runs import QUICK, assert_same, chunked_text, smallest_budget

OPTIONS = QUICK | {"chunks": 5, "ppl": True, "process_output": True}


@pytest.fixture(scope="module")
def whole(mla_model, text_file):
    return imatrix.collect(mla_model, text_file, **OPTIONS)


@pytest.fixture(scope="module")
def budget(mla_model, text_file):
    return parse_size(smallest_budget(mla_model, text_file, **OPTIONS))


def test_each_window_runs_once_a_pass(whole, budget, mla_model, text_file, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(drivers, "PASS_CHUNKS", 2)
    visits, through = [], drivers.LayerDriver._through

    def watch(self, window, chunks, *files):
        visits.append(([chunk.number for chunk in chunks], window.start))
        return through(self, window, chunks, *files)

    monkeypatch.setattr(drivers.LayerDriver, "_through", watch)
    found = imatrix.collect(mla_model, text_file, max_memory=budget, **OPTIONS)
    assert_same(found, whole, 1e-12)
    for key in ("perplexity", "error"):
        assert found.metadata["run"][key] == pytest.approx(whole.metadata["run"][key], 1e-9)
    starts = sorted({start for _, start in visits})
    assert len(starts) == int(re.search(r"in (\d+) parts", caplog.text)[1]) > 2
    assert visits == [(chunks, start) for chunks in ([0, 1], [2, 3], [4]) for start in starts]


def test_the_smallest_budget_named_is_the_smallest(budget, mla_model, text_file):
    with pytest.raises(imatrix.OptionError, match=f"works is {budget >> 20}M"):
        imatrix.collect(mla_model, text_file, max_memory=budget - 2**20, **OPTIONS)


def test_a_model_that_does_not_fit_is_streamed_unasked(
    whole, budget, mla_model, text_file, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(Machine, "here", lambda: Machine(1, budget))
    assert_same(imatrix.collect(mla_model, text_file, **OPTIONS), whole, 1e-12)
    assert "does not fit in memory" in caplog.text


def test_streaming_works_with_workers_and_our_matmul(mla_model, text_file):
    options = QUICK | {"chunks": 3, "workers": 2, "matmul": "kernel"}
    budget = smallest_budget(mla_model, text_file, **options)
    streamed = imatrix.collect(mla_model, text_file, max_memory=budget, **options)
    assert_same(streamed, imatrix.collect(mla_model, text_file, **options), 1e-12)


def test_a_streamed_run_converges_at_the_end_of_a_pass(dense_model, tmp_path):
    text = chunked_text(tmp_path / "text.txt", [], 50)
    budget = smallest_budget(dense_model, text, **QUICK)
    found = imatrix.collect(dense_model, text, max_memory=budget, until_converged=0.5, **QUICK)
    assert (found.chunk_count, found.metadata["run"]["stopped"]) == (32, "converged")


def test_an_unmapped_model_cannot_be_streamed(budget, mla_model, text_file):
    with pytest.raises(imatrix.OptionError, match="cannot be combined with --load-mode none"):
        imatrix.collect(mla_model, text_file, max_memory=budget, load_mode="none", **OPTIONS)


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the size of a mapping.")
def test_only_a_window_of_the_weights_stays_mapped(text_file, tmp_path, monkeypatch):
    model = models.dense(tmp_path / "deep.gguf", layers=24)
    resident, run = [], Session.run

    def watch(self, tasks):
        yield from run(self, tasks)
        maps = psutil.Process(self.group.workers[0].pid).memory_maps()
        resident.append(sum(each.rss for each in maps if each.path == str(model)))

    budget = parse_size(smallest_budget(model, text_file, **QUICK)) + (4 << 20)
    monkeypatch.setattr(Session, "run", watch)
    imatrix.collect(model, text_file, chunks=1, max_memory=budget, **QUICK)
    assert 0 < max(resident) < model.stat().st_size / 4


def test_a_stage_gets_each_weights_sums_in_one_window(whole, mla_model, text_file, tmp_path):
    class Keeping(drivers.Stage):
        def take_window(self, visit):
            taken.append(dict(visit.run_original({})[0].matrix.items()))
            return ChunkStats()

    options, taken = CollectOptions.of(OPTIONS), []
    checkpoint = Checkpoint(WorkDir(tmp_path), Key(""))
    state = checkpoint.state
    with Session(options) as session:
        session.open(ModelSpec(read_model(mla_model), options, Purpose.REPLAY, head=True))
        chunks = session.select(Corpus([text_file], None, options.text))
        session.load()
        drivers.drive(session, checkpoint, Keeping(Progress(False, "")), chunks)
    assert (len(taken) > 2, state.total.taken, len(state.total.matrix)) == (True, 5, 0)
    names = [name for window in taken for name in window]
    assert sorted(names) == sorted(set(session.graph.owners.values()))
    for name, entry in (item for window in taken for item in window.items()):
        assert entry.squares == pytest.approx(whole[name].squares, 1e-12)
