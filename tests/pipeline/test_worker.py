"""The callback and its plan, with the engine in this process so that they can be watched."""

import dataclasses
import gc
import threading
import weakref

import numpy as np
import pytest

from imatrix.engine.abi import tensor
from imatrix.engine.graph import hook
from imatrix.errors import EngineError
from imatrix.formats.model import read_model
from imatrix.options.run import RunOptions
from imatrix.pipeline.accumulators import Squares
from imatrix.pipeline.messages import Task
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.stats import Chunk
from imatrix.pipeline.worker import Worker


@pytest.fixture
def loaded(dense_model):
    return load(dense_model)


def load(model):
    setup = ModelSpec(read_model(model), RunOptions(ctx_size=32)).setup
    worker = Worker()
    graph = worker.load(dataclasses.replace(setup, backends={"F32": "kernel"}), 1)
    task = Task([Chunk(0, 0, np.arange(32, dtype=np.int32), "")], range(graph.nodes))
    return lambda: worker.run(task)[0].matrix


def test_a_shared_input_is_summed_once(loaded):
    assert [name.split(".")[2] for name in loaded() if name.startswith("blk.0.")] == [
        *("attn_q", "attn_output", "ffn_gate", "ffn_down")
    ]


def test_nothing_is_computed_after_the_last_wanted_input(loaded, monkeypatch):
    computed, multiplied = [], []
    multiply = hook.Multiplier.multiply

    def watch(self, way, node, *rest):
        multiplied.append(node.source(0).label)
        multiply(self, way, node, *rest)

    def ask(self, index, node, original=hook.ForwardPass.ask):
        decision = original(self, index, node)
        computed.extend([node.label] * decision[0])
        return decision

    monkeypatch.setattr(hook.Multiplier, "multiply", watch)
    monkeypatch.setattr(hook.ForwardPass, "ask", ask)
    loaded()
    assert len(multiplied) == 13
    assert "blk.1.ffn_down.weight" not in multiplied
    assert computed[-1] == "ffn_swiglu-1"


def test_an_error_in_the_callback_is_raised_and_spoils_nothing(loaded, monkeypatch):
    expected, add = loaded(), Squares.add

    def fail(self, use, *rest):
        if use.weight == "blk.1.attn_output.weight":
            raise EngineError("in the callback")
        add(self, use, *rest)

    with monkeypatch.context() as patch, pytest.raises(EngineError, match="in the callback"):
        patch.setattr(Squares, "add", fail)
        loaded()
    again = loaded()  # On the reused graph, whose skipped nodes must be back.
    assert all((again[name].squares == expected[name].squares).all() for name in expected)


def test_after_an_error_the_scheduler_still_finds_valid_expert_ids(moe_model, monkeypatch):
    """It reads them just before it asks about the experts, if those are bound for a GPU."""
    seen, call = [], hook.Hook._call

    def watch(self, address, asking, data):
        node = tensor.at(address)
        if asking and self._failure and tensor.op_name(node.op) == "MUL_MAT_ID":
            seen.extend(tensor.elements(node.source(2)).ravel().tolist())
        return call(self, address, asking, data)

    def fail(self, use, *rest):
        if use.weight == "blk.0.ffn_gate_inp.weight":
            raise EngineError("at the router")

    monkeypatch.setattr(hook.Hook, "_call", watch)
    monkeypatch.setattr(Squares, "add", fail)
    with pytest.raises(EngineError, match="at the router"):
        load(moe_model)()
    assert len(seen) == 2 * 3 * 32 * 2 and set(seen) <= set(range(8))


def test_no_view_outlives_its_callback(loaded, monkeypatch):
    views, add = [], Squares.add

    def watch(self, use, x, routing):
        assert not any(view() is not None for view in views)
        views.append(weakref.ref(x))
        add(self, use, x, routing)

    monkeypatch.setattr(Squares, "add", watch)
    gc.disable()  # Nor may one wait for the collector of cycles.
    try:
        loaded()
    finally:
        gc.enable()
    assert len(views) == 8
    assert not any(view() is not None for view in views)


def test_the_callback_and_the_kernel_fit_a_small_stack(loaded):
    results = []
    before = threading.stack_size(512 * 1024)
    try:
        (thread := threading.Thread(target=lambda: results.append(loaded()))).start()
        thread.join()
    finally:
        threading.stack_size(before)
    assert results[0]["blk.1.ffn_down.weight"].counts.tolist() == [32]
