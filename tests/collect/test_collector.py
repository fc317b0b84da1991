import _thread
import threading
import time

import numpy as np
import psutil
import pytest

import imatrix
from tests.support.runs import QUICK, assert_same, smallest_budget


def test_texts_added_one_by_one_equal_one_collect(moe_model):
    texts = [f"Document {n} is about {n * 7919} things, more or less." for n in range(12)]
    with imatrix.Collector(moe_model, **QUICK) as collector:
        for text in texts:
            collector.add_text(text)
    assert_same(collector.result(), imatrix.collect(moe_model, texts=texts, **QUICK), 1e-12)


def test_a_remainder_waits_for_the_next_call(dense_model):
    with imatrix.Collector(dense_model, **QUICK) as collector:
        collector.add_tokens(range(40))
        with pytest.raises(imatrix.TextError, match="40 of its 64"):
            collector.result()
        collector.add_tokens(range(40))
        first = collector.result()
        with pytest.raises(imatrix.TextError, match="outside the vocabulary"):
            collector.add_tokens([1, 99999])
        collector.add_tokens(range(48))
        assert collector.result().chunk_count == 2
    assert first["blk.0.attn_q.weight"].counts.tolist() == [64]  # A result is a copy.
    with pytest.raises(imatrix.OptionError, match="closed"):
        collector.add_text("More.")


def test_an_interrupted_call_keeps_its_finished_chunks(dense_model):
    tokens = np.random.default_rng(0).integers(0, 256, 64 * 20_000)
    before = set(psutil.Process().children())

    def interrupt():
        while collector._state.total.taken < 3:
            time.sleep(0.005)
        _thread.interrupt_main()

    with imatrix.Collector(dense_model, **QUICK) as collector:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            collector.add_tokens(tokens)
        assert set(psutil.Process().children()) <= before
        done = collector.result().chunk_count
        assert 3 <= done < 20_000
        collector.add_tokens(tokens[64 * done : 64 * (done + 2)])
    with imatrix.Collector(dense_model, **QUICK) as unbroken:
        unbroken.add_tokens(tokens[: 64 * (done + 2)])
    assert_same(collector.result(), unbroken.result(), 1e-12)


def test_a_collector_streams_too(dense_model, text_file):
    results = []
    for budget in (None, smallest_budget(dense_model, text_file, **QUICK)):
        with imatrix.Collector(dense_model, max_memory=budget, **QUICK) as collector:
            collector.add_tokens(range(200))
            collector.add_tokens(range(100))
            results.append(collector.result())
    assert_same(*results, 1e-12)


def test_options_of_a_whole_run_are_refused_not_ignored(dense_model):
    with pytest.raises(imatrix.OptionError, match="Collector has no option 'chunks'"):
        imatrix.Collector(dense_model, chunks=3)
